"""The endings that people have reported, beyond the shapes-by-faults matrix."""

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError, WorkerLostError
from kombu.exceptions import EncodeError

import failwell
from lab import Boom, Lab, QuotaError
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis")) as lab:
        lab.main = lab.worker(concurrency=4)
        yield lab


def test_clearing_the_chain_ends_it_as_stopped_and_a_resume_goes_on(lab):
    case = lab.case()
    result = (case.step("X", "cut") | case.step("b") | case.step("c")).on_error(case.errback())()
    with pytest.raises(failwell.Stopped):
        case.result("c").get(timeout=30)
    run = lab.ended(result)
    assert (run.state, case.states(run)) == (
        "stopped",
        {"X": "succeeded", "b": "skipped", "c": "skipped"},
    )
    assert (case.result("X").get(timeout=5), case.events("errback")) == ("X()", [])
    assert lab.resume(result).get(timeout=30) == "c(b(X()))"
    assert case.names("start") == ["X", "b", "c"]


def test_a_task_that_swallows_a_terminate_is_revoked_all_the_same(lab):
    case = lab.case()
    result = (case.step("X", "swallow_exit") | case.step("b")).delay()
    case.wait_started("X")
    wait_for(lambda: case.id("X") in str(lab.app.control.inspect(limit=1).active()))
    case.result("X").revoke(terminate=True)
    assert lab.ended(result).state == "cancelled"
    case.wait("done")
    with pytest.raises(TaskRevokedError):
        result.get(timeout=30)
    assert (case.result("X").state, case.names("start")) == ("REVOKED", ["X"])


@pytest.mark.expects_log(r"is lost: \S+ died")
@pytest.mark.parametrize(
    ("fault", "options", "error"),
    [
        ("kill_child", {}, "WorkerLostError"),
        ("hang", {"time_limit": 1}, "TimeLimitExceeded"),
        ("reject", {}, "Reject"),
        ("quota", {}, "QuotaError"),
    ],
)
def test_on_failure_and_the_errback_both_run_once(lab, fault, options, error):
    case = lab.case()
    lab.ended(case.step("X", fault).set(**options).on_error(case.errback()).delay())
    case.wait("after_return")
    assert (case.names("on_failure"), len(case.events("errback"))) == ([error], 1)


def test_a_failure_stored_by_hand_is_readable_and_ends_the_chain(lab):
    case = lab.case()
    result = (case.step("X", "stored_failure") | case.step("b")).on_error(case.errback()).delay()
    assert lab.ended(result).state == "failed"
    assert case.result("X").state == "FAILURE"
    with pytest.raises(failwell.TaskFailed) as caught:
        case.result("b").get(timeout=5)
    assert caught.value.meta == {"reason": "x"}
    assert len(case.events("errback")) == 1


def test_a_success_stored_by_hand_counts_in_a_chord(lab):
    case = lab.case()
    result = chord([case.step("X", "stored_success"), case.step("s")], case.step("b")).delay()
    assert result.get(timeout=30) == "b([by hand, s()])"
    assert lab.ended(result).state == "succeeded"


def test_a_task_that_passes_its_chain_on_has_not_stopped(lab):
    case = lab.case()
    result = (case.step("X", "pass_chain_on") | case.step("b")).delay()
    assert result.get(timeout=30) == "b(heir())"
    assert [step.state for step in lab.ended(result).steps] == ["succeeded"] * 3


def test_an_unserialisable_result_stops_an_immutable_successor(lab):
    case = lab.case()
    workflow = case.step("X", "unserialisable") | case.step("b").set(immutable=True)
    result = workflow.on_error(case.errback()).delay()
    lab.ended(result)
    with pytest.raises(EncodeError):
        case.result("b").get(timeout=5)
    assert (case.names("start"), len(case.events("errback"))) == (["X"], 1)


@pytest.mark.expects_log(r"is lost\. Its process died 3 times", r"is lost: \S+ died")
def test_a_task_that_always_kills_its_process_runs_three_times(lab):
    case = lab.case()
    result = (case.step("X", "kill_child", "late") | case.step("b")).on_error(case.errback())()
    run = lab.ended(result)
    assert (run.cause.state, len(run.cause.attempts), case.names("start")) == ("lost", 3, ["X"] * 3)
    with pytest.raises(WorkerLostError, match="failwell_max_crashes"):
        result.get(timeout=5)
    assert len(case.events("errback")) == 1


@pytest.mark.parametrize("throw", [True, False])
def test_an_attempt_that_its_retry_overtakes_leaves_the_result_alone(lab, throw):
    case = lab.case()
    result = case.step("X", "retry_and_linger", throw=throw).delay()
    case.wait("on_failure")
    case.open("overtaken")
    wait_for(lambda: f"[{result.id}] retry:" in lab.main.log())
    assert result.state == "FAILURE"


def test_a_step_that_waits_for_its_retry_shows_why(lab):
    case = lab.case()
    result = case.step("X", "slow_retry").delay()
    wait_for(lambda: f"[{result.id}] retry:" in lab.main.log())
    assert (result.state, repr(result.result)) == ("RETRY", "Boom('later')")
    assert "Boom: later" in result.traceback


@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.parametrize("fault", ["exception", "retries", "reject", "exit", "stop"])
def test_a_pool_process_keeps_no_traceback_of_a_step_that_has_ended(servers, fault):
    with Lab(*servers("redis")) as lab:
        lab.worker(concurrency=1, settings={"lab_mishap": "never_collect"})

        def kept_after(failures):
            for _ in range(failures):
                lab.ended(lab.case().step("X", fault).delay())
            return lab.app.signature("lab.tracebacks").delay().get(timeout=30)

        # An old redis-py keeps the frames around an error reply, which a process's first step gets.
        kept_after(1)
        assert kept_after(1) == kept_after(3)


def test_a_receiver_of_before_task_publish_is_shown_each_queue(servers):
    with Lab(*servers("redis")) as lab:
        worker = lab.worker(concurrency=1, settings={"lab_mishap": "watch_declarations"})
        case = lab.case()
        lab.ended((case.step("a") | case.step("b") | case.step("c")).delay())
        assert f"{case.id('c')} declares ['celery']" in worker.log()


def test_a_step_that_takes_a_signal_meant_for_another_is_lost_and_not_cancelled(servers):
    with Lab(*servers("redis")) as lab:
        lab.worker(concurrency=1, settings={"lab_mishap": "terminate_on_command"})
        case = lab.case()
        result = case.step("X", "hang").on_error(case.errback()).delay()
        wait_for(lambda: case.id("X") in str(lab.app.control.inspect(limit=1).active()))
        lab.app.control.broadcast("strike")
        assert (lab.ended(result).cause.state, len(case.events("errback"))) == ("lost", 1)


def test_a_swallowed_retry_sends_one_retry_and_one_successor(lab):
    case = lab.case()
    result = (case.step("X", "swallow_retry") | case.step("b")).delay()
    run = lab.ended(result)
    assert case.names("start") == ["X"] * 4 + ["b"]
    assert [attempt.state for attempt in run.steps[0].attempts] == ["retried"] * 3 + ["succeeded"]


def test_a_retry_that_does_not_throw_lets_the_attempt_finish_as_celery_documents(lab):
    case = lab.case()
    result = (case.step("X", "retry_and_go_on") | case.step("b")).delay()
    assert lab.ended(result).state == "succeeded"
    assert case.names("done") == ["X", "X", "b", "b"]


def test_a_step_keeps_its_last_twenty_attempts(lab):
    case = lab.case()
    run = lab.ended(case.step("X", "many_retries").delay())
    assert len(case.events("start")) == 25
    assert [attempt.state for attempt in run.cause.attempts] == ["retried"] * 19 + ["failed"]
    assert run.cause.attempts[0].error.type == "Boom"


def test_a_member_added_to_a_chord_is_part_of_its_run(lab):
    case = lab.case()
    result = chord([case.step("a", "add_member")], case.step("b")).delay()
    assert sorted(result.get(timeout=30)) == sorted("b([a(), extra()])")
    assert [step.state for step in lab.ended(result).steps] == ["succeeded"] * 3


def test_a_message_that_cannot_be_decoded_ends_its_chain(lab):
    case = lab.case()
    result = (case.step("a") | case.step("X").set(serializer="pickle") | case.step("b")).delay()
    run = lab.ended(result)
    assert (case.states(run)["X"], run.cause.error.type) == ("failed", "ContentDisallowed")
    assert case.result("b").state == "FAILURE"


def test_a_group_that_is_only_half_sent_ends_as_failed(lab):
    case = lab.case()
    with pytest.raises(TypeError):
        group(case.step("a"), case.task("narrow", name="X")).delay()
    run = lab.ended(case.id("a"))
    assert (run.state, run.cause.error.type, case.names("done")) == ("failed", "TypeError", ["a"])


@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_exceptions_come_back_whole_also_without_failwell(servers, serializer):
    settings = {"result_serializer": serializer, "accept_content": ["json", "pickle"]}
    with Lab(*servers("redis"), **settings) as lab:
        lab.worker(pool="solo")
        case = lab.case()
        result = chord([case.step("X", "quota")], case.step("b")).delay()
        lab.ended(result)
        with pytest.raises(ChordError) as caught:
            case.result("b").get(timeout=5)
        error = caught.value.__cause__
        assert (type(error), str(error)) == (QuotaError, "acme is over its quota of 10")
        assert (error.account, error.limit) == ("acme", 10)
        lab.ended(case.step("Y", "stop").delay())
        assert case.result("Y").result.reason == "access revoked"
        plain = lab.new_app(install=False)
        with pytest.raises(TaskRevokedError, match="access revoked"):
            plain.AsyncResult(case.id("Y")).get(timeout=5)


@pytest.mark.expects_log(r"lab\.late\S+ finished late")
def test_a_step_that_outlasts_the_visibility_timeout_has_one_successor(servers):
    with Lab(*servers("redis")) as lab:
        lab.worker(concurrency=3)
        case = lab.case()
        result = (case.step("X", task="late", gate="go") | case.step("b", task="late")).delay()
        case.wait_started("X")
        lab.redeliver()
        case.wait("start", 2)
        case.open()
        assert result.get(timeout=30) == "b(X())"
        case.wait("done", 3)
        assert lab.ended(result).state == "succeeded"
        assert case.names("start") == ["X", "X", "b"]


@pytest.mark.expects_log("failwell has no journal", "stopped: access revoked")
def test_without_a_journal_chords_still_end(servers):
    with Lab(*servers("redis"), failwell_backend="off") as lab:
        worker = lab.worker(pool="threads")
        [notice] = [line for line in worker.log().splitlines() if "no journal" in line]
        assert "Set failwell_backend" in notice
        for fault, error, calls in (("exception", ChordError, 1), ("stop", failwell.Stopped, 0)):
            case = lab.case()
            inner = chord([case.step("s"), case.step("X", fault)], case.step("b"))
            chord([inner, case.step("t")], case.step("c")).on_error(case.errback()).delay()
            with pytest.raises(error):
                case.result("c").get(timeout=30)
            case.wait("after_return", 3)
            assert len(case.events("errback")) == calls
        with pytest.raises(failwell.JournalUnavailable, match="failwell_backend"):
            lab.report(case.id("c"))


def test_a_half_sent_chord_leaves_no_unlock_polling(servers):
    with Lab(*servers("sqlite")) as lab:
        lab.worker(pool="threads")
        case = lab.case()
        with pytest.raises(TypeError):
            chord([case.step("a"), case.task("narrow", name="X")], case.step("b")).delay()
        assert lab.ended(case.id("a")).state == "failed"
        assert case.result("b").state == "FAILURE"


def test_a_message_that_rabbitmq_drops_as_expired_still_ends_its_run(servers):
    with Lab(*servers("rabbitmq+redis")) as lab:
        worker = lab.worker(pool="threads", args=["-Q", "celery"])
        case = lab.case()
        unheard = case.step("X").set(queue="unheard", expires=0.5)
        result = (case.step("a") | unheard | case.step("b")).on_error(case.errback()).delay()
        run = lab.ended(result)
        assert case.states(run) == {"a": "succeeded", "X": "failed", "b": "skipped"}
        assert (case.result("b").state, len(case.events("errback"))) == ("REVOKED", 1)
        lab.app.control.add_consumer("unheard", destination=[worker.name])
        assert lab.resume(result, rerun_expired=True).get(timeout=30) == "b(X(a()))"


@pytest.mark.expects_log("stopped: access revoked")
def test_rpc_results_reach_their_publisher(servers):
    broker, journal = servers("rabbitmq+redis")
    with Lab(broker, "rpc://", failwell_backend=journal) as lab:
        lab.worker(pool="threads")
        for fault, error in (("exception", Boom), ("stop", failwell.Stopped)):
            case = lab.case()
            result = (case.step("X", fault) | case.step("b")).delay()
            with pytest.raises(error):
                result.get(timeout=30, follow_parents=False)


def test_every_worker_runs_a_broadcast(servers):
    with Lab(*servers("rabbitmq+redis"), lab_broadcast=True) as lab:
        workers = [lab.worker(pool="solo"), lab.worker(concurrency=1)]
        for task in ("step", "late"):
            case = lab.case()
            case.step("a", task=task, gate="go").apply_async(queue="everyone")
            case.wait("start", 2)
            case.open()
            case.wait("after_return", 2)
        assert not any("finished late" in worker.log() for worker in workers)


def test_a_chord_whose_count_is_lost_is_no_false_success(lab):
    case = lab.case()
    result = chord([case.step("a", gate="go")], case.step("b")).on_error(case.errback()).delay()
    case.wait_started("a")
    # As result_expires would, had the member taken longer than that.
    assert lab.app.backend.client.delete(lab.app.backend.get_key_for_group(result.parent.id, ".s"))
    case.open()
    with pytest.raises(ChordError, match="never started its body"):
        result.get(timeout=30)
    assert case.states(lab.ended(result)) == {"a": "succeeded", "b": "failed"}
    assert len(case.wait("errback")) == 1


def test_a_chord_that_has_joined_unseen_waits_for_its_body(lab):
    case, backend = lab.case(), lab.app.backend
    result = chord([case.step("a", gate="go")], case.step("b")).delay()
    case.wait_started("a")
    # As another copy of the member leaves it, which has joined while the journal was away.
    backend.client.delete(backend.get_key_for_group(result.parent.id, ".s"))
    backend.client.set(backend.get_key_for_group(result.parent.id, ".c"), "done")
    case.open()
    case.wait("after_return")
    assert result.state == "PENDING"
    backend.store_result(result.id, "b", "SUCCESS")
    assert lab.ended(result).state == "succeeded"


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_a_step_whose_process_dies_before_the_worker_sees_it_start_runs_once(servers):
    with Lab(*servers("redis")) as lab:
        lab.worker(settings={"lab_mishap": "miss_the_first_start"})
        case = lab.case()
        result = case.step("X", "kill_child").on_error(case.errback()).delay()
        assert lab.ended(result).cause.state == "lost"
        assert (case.names("start"), len(case.events("errback"))) == (["X"], 1)


@pytest.mark.expects_log("stopped: access revoked")
def test_a_failure_outranks_an_earlier_stop_in_an_inner_chord_that_polls(servers):
    with Lab(*servers("sqlite")) as lab:
        lab.worker()
        case = lab.case()
        header = [case.step("s", "stop"), case.step("X", "exception", gate="go")]
        inner = chord(header, case.step("b"))
        result = chord([inner, case.step("t")], case.step("c")).on_error(case.errback()).delay()
        wait_for(lambda: case.result("c").state == "REVOKED")
        assert case.result("b").state == "PENDING"
        case.open()
        assert (lab.ended(result).state, len(case.events("errback"))) == ("failed", 1)
        assert (case.result("b").state, case.result("c").state) == ("FAILURE", "FAILURE")


@pytest.mark.parametrize("recorded", [True, False])
def test_a_poll_that_cannot_send_the_body_is_the_step_to_resume(servers, recorded):
    with Lab(*servers("sqlite")) as lab:
        lab.worker(pool="solo")
        case = lab.case()
        case.app = lab.new_app(install=recorded)
        result = chord([case.step("a")], case.step("b").set(serializer="unheard-of")).delay()
        run = lab.ended(result)
        assert (run.cause.task, case.states(run)["b"]) == ("celery.chord_unlock", "skipped")
        lab.resume(result)
        assert (lab.ended(result).resumes, case.names("start")) == (1, ["a"])
