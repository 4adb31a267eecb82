"""Workers that die, stall, or only seem to."""

import signal

import pytest
from celery import chord
from celery.exceptions import WorkerLostError

import failwell
from lab import Lab
from support import Redis, wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log(r"is lost: \S+ died")]

VICTIM = {"args": ["-Q", "victim"]}


@pytest.fixture(scope="module")
def lab(servers):
    """Its one lasting worker reaps the others, which take from the queue ``victim``."""
    with Lab(*servers("redis")) as lab:
        lab.survivor = lab.worker(pool="threads", args=["-Q", "celery"])
        yield lab


@pytest.fixture(scope="module")
def hasty(servers):
    """The same with the shortest lease, since a paused worker is given eight."""
    with Lab(*servers("redis"), failwell_lease="1s") as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        yield lab


def start_on_victim(lab, task="step", queue="victim", **arguments):
    case = lab.case()
    step = case.step("X", task=task, **(arguments or {"gate": "go"})).set(queue=queue)
    result = (step | case.step("b")).on_error(case.errback()).delay()
    case.wait_started("X")
    return case, result


@pytest.mark.parametrize(
    ("pool", "how"),
    [("prefork", signal.SIGKILL), ("prefork", signal.SIGQUIT), ("solo", signal.SIGKILL)],
)
def test_a_dead_workers_step_is_lost_and_waits_for_leave_to_run_again(lab, pool, how):
    with lab.worker(pool=pool, **VICTIM) as victim:
        case, result = start_on_victim(lab)
        victim.signal(how)
        with pytest.raises(WorkerLostError):
            case.result("b").get(timeout=60)
    assert case.states(lab.ended(result)) == {"X": "lost", "b": "skipped"}
    assert (len(case.events("errback")), case.wait("on_failure")[0]["name"]) == (
        1,
        "WorkerLostError",
    )
    with pytest.raises(failwell.CannotResume, match="rerun_lost=True"):
        lab.resume(result)
    assert lab.resume(result, done={case.id("X"): "it went out"}).get(30) == "b(it went out)"
    assert case.names("start") == ["X", "b"]


def test_a_restarted_worker_ends_its_own_lost_steps_within_the_default_lease(servers):
    with Lab(*servers("redis"), failwell_lease=None) as lab:
        with lab.worker(name="same@test"):
            _, result = start_on_victim(lab, queue="celery")
        lab.worker(name="same@test")
        assert lab.ended(result).cause.state == "lost"


def test_late_and_prefetched_messages_are_delivered_again(lab):
    with lab.worker(concurrency=1, settings={"worker_prefetch_multiplier": 4}, **VICTIM):
        late, result = start_on_victim(lab, "late")
        prefetched = lab.case().step("p").set(queue="victim").delay()
        lab.seen(prefetched)
    for waiting in (result, prefetched):
        run = lab.seen(waiting, lambda run: "Waiting for the broker to redeliver" in str(run))
        assert (run.state, run.steps[0].state) == ("running", "pending")
    late.open()
    with lab.worker(pool="solo", **VICTIM):
        assert (result.get(timeout=30), prefetched.get(timeout=30)) == ("b(X())", "p()")
        assert [one.state for one in lab.ended(result).steps[0].attempts] == ["lost", "succeeded"]
    assert late.events("errback") == []


def test_retry_on_worker_lost_is_honoured_when_the_whole_worker_dies(lab):
    with lab.worker(pool="solo", **VICTIM):
        case, result = start_on_victim(lab, "retry_if_lost")
    case.open()
    with lab.worker(pool="solo", **VICTIM):
        assert result.get(timeout=60) == "b(X())"
    assert [start["retries"] for start in case.events("start")] == [0, 1, 0]


@pytest.mark.expects_log(r"is lost\. Its process died 3 times")
def test_a_step_that_kills_three_whole_workers_is_not_run_again(servers):
    with Lab(*servers("rabbitmq+redis")) as lab:
        case = lab.case()
        for count in (1, 2, 3):
            with lab.worker(pool="solo", args=["-Q", "idle"]) as victim:
                if count == 1:
                    result = case.step("X", "kill_child", "late").delay()
                lab.app.control.add_consumer("celery", destination=[victim.name])
                wait_for(lambda: not victim.alive())
        lab.worker(pool="solo")
        assert (lab.ended(result).cause.state, case.names("start")) == ("lost", ["X"] * 3)


def test_a_busy_worker_is_never_declared_lost(lab):
    """Each holds the GIL, or drags out a warm shutdown, for three leases."""
    pools = ["prefork", "threads", "solo", "gevent"]
    workers = [lab.worker(pool=pool, args=["-Q", pool]) for pool in pools]
    busy = [start_on_victim(lab, queue=pool, fault="hold_gil", seconds=9) for pool in pools]
    for worker in workers[:2]:
        worker.signal(signal.SIGTERM)
    for case, result in busy:
        assert result.get(timeout=60) == "b(X())"
        assert (lab.ended(result).state, case.events("errback")) == ("succeeded", [])
    for worker in workers:
        worker.kill()


@pytest.mark.expects_log("finished late")
@pytest.mark.parametrize(("pool", "whole_group"), [("prefork", True), ("solo", False)])
def test_a_worker_that_was_paused_for_eight_leases_continues_nothing(hasty, pool, whole_group):
    lab = hasty
    with lab.worker(pool=pool, **VICTIM) as victim:
        case, result = start_on_victim(lab)
        victim.signal(signal.SIGSTOP, group=whole_group)
        assert lab.ended(result).cause.state == "lost"
        case.open()
        victim.signal(signal.SIGCONT, group=whole_group)
        run = lab.seen(result, lambda run: "finished late" in str(run))
    assert (run.state, case.names("start"), len(case.events("errback"))) == ("failed", ["X"], 1)
    assert (case.result("X").state, case.result("b").state) == ("FAILURE", "FAILURE")


@pytest.mark.expects_log("stopped: access revoked")
def test_a_cold_shutdown_leaves_the_result_of_a_step_that_had_just_ended(lab):
    with lab.worker(settings={"lab_mishap": "hang_after_settling"}, **VICTIM) as victim:
        case = lab.case()
        result = case.step("X", "stop").set(queue="victim").delay()
        assert lab.ended(result).state == "stopped"
        wait_for(lambda: result.id in str(lab.app.control.inspect([victim.name]).active()))
        victim.signal(signal.SIGQUIT)
        wait_for(lambda: not victim.alive())
    assert case.result("X").state == "REVOKED"


def test_a_rescuer_that_got_no_answer_waits_and_then_ends_the_step(servers):
    with Lab(*servers("redis")) as lab:
        rescuer = lab.worker(
            settings={"lab_mishap": "lose_a_rescuers_answer"}, args=["-Q", "celery"]
        )
        with lab.worker(pool="solo", **VICTIM) as victim:
            case, result = start_on_victim(lab)
            victim.kill()
        assert (lab.ended(result).cause.state, len(case.events("errback"))) == ("lost", 1)
        assert "An answer was lost." in rescuer.log()
        assert "is unreachable" not in rescuer.log(), "it went on as a task does"


def test_a_worker_that_is_paused_as_it_retries_leaves_the_failure_standing(hasty):
    lab = hasty
    with lab.worker(
        pool="solo", settings={"lab_mishap": "pause_before_sending"}, **VICTIM
    ) as victim:
        case = lab.case()
        result = case.step("X", "slow_retry").set(queue="victim").delay()
        assert lab.ended(result).cause.state == "lost"
        victim.signal(signal.SIGCONT)
        # It takes another task only when it is through with that one.
        case.step("next").set(queue="victim").delay().get(timeout=30)
        with pytest.raises(WorkerLostError):
            case.result("X").get(timeout=10)


@pytest.mark.parametrize("moment", ["before finishing", "before handlers", "after a handler"])
def test_on_end_is_sent_once_though_the_finishing_worker_dies(lab, moment):
    with lab.worker(pool="solo", settings={"lab_die": moment}, **VICTIM) as victim:
        case = lab.case()
        result = failwell.on_end(case.step("a").set(queue="victim"), case.task("ended")).delay()
        wait_for(lambda: not victim.alive())
    case.wait("ended")
    run = lab.ended(result)
    store = lab.app.failwell_context.store
    wait_for(lambda: not store.load(run.id).each("o:"))
    lab.case().step("probe").delay().get(timeout=30)
    assert (run.state, len(case.events("ended"))) == ("succeeded", 1)


def test_a_worker_that_dies_after_passing_its_result_on_loses_nothing(lab):
    with lab.worker(pool="solo", settings={"lab_die": "before closing"}, **VICTIM):
        case, result = start_on_victim(lab, fault=None)
        assert result.get(timeout=30) == "b(X())"
    assert (lab.ended(result).state, case.events("errback")) == ("succeeded", [])


def test_a_worker_that_dies_after_passing_a_default_on_does_not_hide_the_failure(lab):
    with lab.worker(pool="solo", settings={"lab_die": "before closing"}, **VICTIM):
        case = lab.case()
        risky = failwell.allow_failure(case.step("X", "exception").set(queue="victim"), default=0)
        result = (risky | case.step("b")).on_error(case.errback()).delay()
        assert result.get(timeout=30) == "b(0)"
    run = lab.ended(result)
    assert (run.state, run.cause.error.type, case.events("errback")) == ("partial", "Boom", [])


@pytest.mark.expects_log(r"journal at \S+ is unreachable")
def test_a_process_that_dies_after_storing_its_result_has_not_failed_in_a_journal_outage(servers):
    broker, backend = servers("redis")
    with Redis() as journal, Lab(broker, backend, failwell_backend=journal.url) as lab:
        worker = lab.worker(concurrency=1, settings={"lab_mishap": "lose_a_process_before_closing"})
        case = lab.case()
        result = case.step("X", gate="go").on_error(case.errback()).delay()
        case.wait_started("X")
        journal.stop()
        case.open()
        # The worker starts a new process only when it has seen to the old one's task.
        case.step("next", gate="never").delay()
        case.wait_started("next")
        assert "signal 9" in worker.log()
        assert (result.state, case.events("errback")) == ("SUCCESS", [])


@pytest.mark.parametrize(
    ("fault", "state", "starts"), [(None, "succeeded", ["X", "b"]), ("exception", "failed", ["X"])]
)
def test_a_chord_ends_though_a_process_dies_in_its_join(lab, fault, state, starts):
    with lab.worker(concurrency=1, settings={"lab_mishap": "lose_a_process_in_a_join"}, **VICTIM):
        case = lab.case()
        header = [case.step("X", fault).set(queue="victim")]
        run = lab.ended(chord(header, case.step("b")).on_error(case.errback()).delay())
    assert (run.state, case.names("start")) == (state, starts)
    assert len(case.events("errback")) == bool(fault)


def test_a_worker_that_dies_after_replacing_its_step_loses_nothing(lab):
    with lab.worker(pool="solo", settings={"lab_die": "before closing"}, **VICTIM):
        case = lab.case()
        by = case.step("a") | case.task("step", name="b")
        first = case.task("replace", name="r", by=by).set(queue="victim")
        result = (first | case.step("c")).on_error(case.errback()).delay()
        assert result.get(timeout=30) == "c(b(a()))"
    assert (lab.ended(result).counts, case.events("errback")) == ({"succeeded": 3}, [])


def test_a_chord_survives_the_death_of_the_process_that_polls_it(servers):
    with Lab(*servers("sqlite")) as lab:
        case = lab.case()
        with lab.worker(pool="solo", settings={"lab_mishap": "die_while_polling"}) as victim:
            result = chord([case.step("a")], case.step("b")).delay()
            wait_for(lambda: not victim.alive())
        lab.redeliver()
        lab.worker(pool="solo")
        assert (result.get(timeout=60), lab.ended(result).state) == ("b([a()])", "succeeded")


def test_a_chord_whose_errback_was_cut_short_still_resumes(lab):
    with lab.worker(concurrency=1, **VICTIM) as victim:
        case = lab.case()
        header = [case.step("X", "exception"), case.step("s", gate="go").set(queue="victim")]
        result = chord(header, case.step("b")).on_error(case.errback(gate="never")).delay()
        case.wait("after_return")
        case.open()
        case.wait("errback")
        victim.signal(signal.SIGQUIT)
        assert case.states(lab.ended(result)) == {"X": "failed", "s": "succeeded", "b": "skipped"}
    case.mend()
    assert lab.resume(result).get(timeout=30) == "b([X(), s()])"
