"""A journal that is away, and processes that have no failwell."""

import signal

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

import failwell
from failwell.adapters.brokers.republishing import republish
from failwell.core.ticket import Ticket
from failwell.engine import finish, jobs
from failwell.engine.step import orphans
from failwell.store.interface import ALL
from lab import Boom, Lab
from support import Proxy, Redis, wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log(r"journal at \S+ is unreachable")]


def charge(case, name):
    return failwell.undoable(case.step(name), undo=case.task("step", name="refund"))


@pytest.mark.expects_log(r"is lost: \S+ died", "item b failed", "items: 2 succeeded")
@pytest.mark.parametrize(
    ("server", "fault"), [("redis", "cut"), ("redis", "freeze"), ("postgres", "freeze")]
)
def test_tasks_run_through_an_outage_and_the_journal_catches_up(request, servers, server, fault):
    store = request.getfixturevalue(f"{server}_server")
    url = store.fresh()
    with Proxy(store) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        through = {"failwell_backend": proxy.through(url)}
        worker = lab.worker(concurrency=3, settings=through, args=["--max-tasks-per-child=2"])
        spanning = lab.case()
        slow = (spanning.step("a", gate="go") | spanning.step("b")).delay()
        spanning.wait_started("a")
        lab.seen(slow, lambda run: run.steps[0].state == "running")
        getattr(proxy, fault)()

        good, bad = lab.case(), lab.case()
        fine = failwell.on_end(good.step("a") | good.step("b"), good.task("ended")).delay()
        header = [bad.step("s"), bad.step("X", "exception")]
        broken = chord(header, bad.step("b")).on_error(bad.errback()).delay()
        paid = lab.case()
        order = charge(paid, "a") | paid.step("X", "exception")
        order.on_error(paid.errback()).delay()
        looped = lab.case()
        loop = looped.task("loop", keys=[*"abc"], behave={"b": "fail"}, checkpoint=True).delay()
        assert loop.get(timeout=60) == [2, 0, ["b"], 0]
        paid.wait("errback")
        assert fine.get(timeout=60) == "b(a())"
        bad.wait("errback")
        wait_for(lambda: not lab.app.failwell_context.store.workers(), what="the lease to run out")
        news = [line for line in worker.log().splitlines() if "The journal at" in line]
        assert len([line for line in news if "is unreachable" in line]) == 1, news
        proxy.heal()

        assert (lab.ended(fine).state, len(good.wait("ended"))) == ("succeeded", 1)
        assert bad.states(lab.ended(broken)) == {"s": "succeeded", "X": "failed", "b": "skipped"}
        bad.mend()
        assert lab.resume(broken).get(timeout=30) == "b([s(), X()])"
        # The spool has kept the loop's checkpoints.
        assert lab.ended(loop).state == "partial"
        looped.mend()
        lab.resume(loop)
        assert lab.ended(loop).state == "succeeded"
        assert [entry["name"] for entry in looped.events("item")] == [*"abcb"]
        # The spool has kept the result that its undo needs.
        lab.seen(paid.id("a"), lambda run: run.state == "failed" and not run.gaps)
        failwell.roll_back(paid.id("a"), app=lab.app)
        assert lab.ended(paid.id("a")).state == "rolled_back"
        assert paid.events("start")[-1]["inputs"] == ["a()"]
        # Once a truly lost step has been reaped, the slow one has been looked at too.
        with lab.worker(pool="solo", args=["-Q", "victim"]):
            victim = lab.case()
            lost = victim.step("X", gate="go").set(queue="victim").delay()
            victim.wait_started("X")
        wait_for(lambda: lab.ended(lost))
        spanning.open()
        assert (slow.get(timeout=30), lab.ended(slow).state) == ("b(a())", "succeeded")
        assert len(bad.events("errback")) == 1


def test_a_run_whose_writes_were_lost_ends_with_gaps(servers, redis_server):
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        case = lab.case()
        proxy.cut()
        # On a host of its own, which takes its buffer with it.
        cut_off = {"failwell_backend": proxy.through(url)}
        with lab.worker(pool="solo", settings=cut_off, args=["-Q", "far"]):
            far = [step.set(queue="far") for step in case.steps("bc")]
            result = (case.step("a") | far[0] | far[1]).delay()
            assert result.get(timeout=30) == "c(b(a()))"
            paid = lab.case()
            last = paid.step("X", "exception").on_error(paid.errback())
            (charge(paid, "a") | charge(paid, "b").set(queue="far") | last).delay()
            paid.wait("errback")
        lab.ended(paid.id("a"))
        with pytest.raises(failwell.FailwellError, match=rf"{paid.id('b')}.* journal was away"):
            failwell.roll_back(paid.id("a"), app=lab.app)
        run = lab.ended(result)
        assert (run.state, run.counts, run.gaps) == ("succeeded", {"succeeded": 3}, True)
        assert "This report has gaps" in str(run)


class TestAChordWhoseFailedMemberIsRecordedLate:
    @pytest.fixture
    def proxy(self, redis_server):
        with Proxy(redis_server) as proxy:
            yield proxy

    @pytest.fixture
    def lab(self, servers, redis_server, proxy):
        """The worker of the queue ``far`` is cut off from the journal."""
        url = redis_server.fresh()
        with Lab(*servers("redis"), failwell_backend=url) as lab:
            lab.worker(pool="threads", args=["-Q", "celery"])
            proxy.cut()
            cut_off = {"failwell_backend": proxy.through(url)}
            lab.far = lab.worker(pool="solo", settings=cut_off, args=["-Q", "far"])
            yield lab

    def test_it_does_not_succeed_meanwhile(self, lab, proxy):
        case = lab.case()
        header = [case.step("X", "exception").set(queue="far"), case.step("s", gate="go")]
        (case.step("a").set(queue="far") | chord(header, case.step("b"))).delay()
        wait_for(lambda: case.result("b").state == "FAILURE")
        case.open()
        [head] = wait_for(lambda: lab.app.failwell_context.store.tagged([ALL]))
        assert case.states(lab.ended(head.id)) == {"s": "succeeded", "b": "failed"}
        proxy.heal()
        lab.seen(head.id, lambda run: run.state == case.states(run).get("X") == "failed")
        case.mend()
        assert lab.resume(head.id).get(timeout=30) == "b([X(a()), s(a())])"
        assert lab.ended(head.id).state == "succeeded"

    def test_its_body_is_blamed_only_until_then(self, lab, proxy):
        case = lab.case()
        case.app = lab.new_app(install=False)
        header = [case.step("s"), case.step("X", "exception").set(queue="far")]
        chord(header, case.step("b")).delay()
        assert case.states(lab.ended(case.id("s"))) == {"s": "succeeded", "b": "failed"}
        proxy.heal()
        run = lab.seen(case.id("s"), lambda run: len(run.steps) == 3 and run.state == "failed")
        assert case.states(run) == {"s": "succeeded", "X": "failed", "b": "skipped"}
        case.mend()
        lab.far.stop()
        resumed = lab.resume(run.id)
        assert case.states(lab.report(run.id)) == {"s": "succeeded", "X": "pending", "b": "pending"}
        lab.worker(pool="solo", args=["-Q", "far"])
        assert resumed.get(timeout=30) == "b([s(), X()])"
        assert lab.ended(run.id).state == "succeeded"


@pytest.mark.expects_log("the result backend or the broker is away")
@pytest.mark.parametrize("fault", [None, "exception"])
def test_an_ending_waits_for_a_result_backend_that_is_away(servers, fault):
    broker, journal = servers("redis")
    quick = {"retry_policy": {"max_retries": 1}}
    with (
        Redis() as results,
        Lab(
            broker, results.url, failwell_backend=journal, result_backend_transport_options=quick
        ) as lab,
    ):
        worker = lab.worker()
        case = lab.case()
        header = [case.step("X", fault, gate="go")]
        chord(header, case.step("b")).on_error(case.errback()).delay()
        case.wait_started("X")
        results.stop()
        case.open()
        wait_for(lambda: "is away" in worker.log())
        results.start()
        assert lab.ended(case.id("b")).state == ("failed" if fault else "succeeded")
        assert lab.new_app().AsyncResult(case.id("b")).state == ("FAILURE" if fault else "SUCCESS")
        assert (case.names("start").count("X"), len(case.events("errback"))) == (1, bool(fault))


@pytest.mark.expects_log("the result backend or the broker is away")
@pytest.mark.parametrize(("fault", "state"), [(None, "succeeded"), ("exception", "failed")])
def test_a_successor_that_is_out_survives_a_result_backend_that_is_away(servers, fault, state):
    broker, journal = servers("redis")
    quick = {"result_backend_transport_options": {"retry_policy": {"max_retries": 1}}}
    with Redis() as results, Lab(broker, results.url, failwell_backend=journal, **quick) as lab:
        worker = lab.worker(args=["-Q", "celery"])
        case = lab.case()
        first = failwell.allow_failure(case.step("a", fault, gate="go"))
        (first | case.step("b").set(queue="slow")).delay()
        case.wait_started("a")
        results.stop()
        case.open()
        wait_for(lambda: "is away" in worker.log())
        results.start()
        lab.seen(case.id("a"), lambda run: run.steps[0].state == state)
        with lab.app.connection() as connection:
            assert connection.default_channel.queue_declare("slow").message_count == 1
        lab.app.control.add_consumer("slow")
        assert lab.ended(case.id("a")).state == ("partial" if fault else "succeeded")
        assert case.names("start") == ["a", "b"]


@pytest.mark.expects_log("could not store the state RETRY")
@pytest.mark.expects_log("is unreachable", "is away")
def test_a_process_that_dies_while_results_and_journal_are_away_is_lost_afterwards(servers):
    broker, _ = servers("redis")
    quick = {"result_backend_transport_options": {"retry_policy": {"max_retries": 1}}}
    with Redis() as results, Lab(broker, results.url, **quick) as lab:
        worker = lab.worker(concurrency=1)
        case = lab.case()
        case.step("X", "kill_child", gate="go").on_error(case.errback()).delay()
        case.wait_started("X")
        results.stop()
        case.open()
        wait_for(lambda: "is away" in worker.log())
        results.start()
        assert (lab.ended(case.id("X")).cause.state, len(case.wait("errback"))) == ("lost", 1)


@pytest.mark.expects_log("could not store the state RETRY")
def test_a_retry_is_sent_though_the_soft_time_limit_strikes_as_its_state_is_stored(servers):
    with Lab(*servers("redis")) as lab:
        worker = lab.worker(settings={"lab_mishap": "run_out_of_time_storing_retry"})
        case = lab.case()
        run = lab.ended(case.step("X", "retries").delay())
        assert (run.cause.error.type, case.names("start")) == ("Boom", ["X"] * 3)
        assert "could not store the state RETRY: SoftTimeLimitExceeded" in worker.log()


def test_a_poll_that_is_interrupted_as_it_fails_its_chord_still_calls_the_errback(servers):
    with Lab(*servers("sqlite")) as lab:
        lab.worker(pool="solo", settings={"lab_mishap": "fail_a_polls_first_store"})
        case = lab.case()
        workflow = chord([case.step("X", "exception")], case.step("b"))
        result = workflow.on_error(case.errback()).delay()
        assert (lab.ended(result).state, len(case.events("errback"))) == ("failed", 1)
        case.mend()
        assert lab.resume(result).get(timeout=30) == "b([X()])"


@pytest.mark.expects_log("stopped: access revoked")
def test_a_poll_that_is_interrupted_as_it_stops_its_chord_does_not_fail_the_run(servers):
    with Lab(*servers("sqlite")) as lab:
        lab.worker(pool="solo", settings={"lab_mishap": "fail_a_polls_first_store"})
        case = lab.case()
        result = chord([case.step("X", "stop")], case.step("b")).on_error(case.errback()).delay()
        assert (lab.ended(result).state, case.events("errback")) == ("stopped", [])
        case.mend()
        assert lab.resume(result).get(timeout=30) == "b([X()])"


def test_a_worker_that_stops_before_it_has_noticed_an_outages_end_still_replays(
    servers, redis_server
):
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        settings = {"failwell_backend": proxy.through(url), "lab_mishap": "never_beat"}
        worker = lab.worker(settings=settings)
        proxy.cut()
        result = lab.case().step("a").delay()
        result.get(timeout=30)
        wait_for(lambda: f"{result.id}] succeeded" in worker.log())
        proxy.heal()
        worker.stop()
        assert lab.report(result).state == "succeeded"


@pytest.mark.expects_log("finished late")
def test_a_copy_that_began_in_an_outage_leaves_the_step_to_its_holder(servers, redis_server):
    url = redis_server.fresh()
    settings = {"failwell_backend": url, "failwell_lease": "2m"}
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), **settings) as lab:
        owner = lab.worker(pool="solo")
        case, context = lab.case(), lab.app.failwell_context
        result = (case.step("a", gate="go") | case.step("b")).delay()
        case.wait_started("a")
        owner.signal(signal.SIGSTOP)
        proxy.cut()
        other = lab.worker(pool="solo", settings={"failwell_backend": proxy.through(url)})
        record = context.store.load(lab.report(result).id)
        [step_key] = record.step_states
        saved = orphans.saved_message(context, record.head.id, step_key)
        message = context.payloads.decode_message(saved)
        with lab.app.producer_or_acquire() as producer:
            republish(
                context.app, producer, message, Ticket(record.head.id, step_key), context.namespace
            )
        case.wait("start", 2)
        proxy.heal()
        wait_for(lambda: f"{proxy.through(url)} is back" in other.log())
        case.open()
        lab.seen(result, lambda run: "finished late" in str(run))
        owner.signal(signal.SIGCONT)
        assert (result.get(timeout=30), lab.ended(result).state) == ("b(a())", "succeeded")


@pytest.mark.expects_log("the result backend or the broker is away")
@pytest.mark.parametrize("away", ["failwell_backend", "result_backend"])
def test_a_cancelled_step_that_ran_in_an_outage_is_not_resumed_unasked(redis_server, away):
    """By default the journal is with the results, so the step cannot store its own either."""
    urls = {"result_backend": redis_server.fresh(), away: redis_server.fresh()}
    with Proxy(redis_server) as proxy, Lab(redis_server.fresh(), **urls) as lab:
        case = lab.case()
        result = failwell.start(case.step("a"), app=lab.app)
        assert failwell.cancel(result)
        proxy.cut()
        worker = lab.worker(pool="solo", settings={away: proxy.through(urls[away])})
        wait_for(lambda: case.events("after_return") or "has ended, but" in worker.log())
        proxy.heal()
        assert lab.seen(result, lambda run: "finished late" in str(run)).state == "cancelled"
        with pytest.raises(failwell.CannotResume, match="may already have done its work"):
            lab.resume(result)
        assert lab.resume(result, done={case.id("a"): "paid"}).get(timeout=30) == "paid"
        assert case.names("start") == ["a"]


def test_a_cancelled_run_that_went_through_in_an_outage_tells_its_handler(servers, redis_server):
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        case = lab.case()
        steps = case.step("X", "retry_once") | case.step("b")
        result = failwell.start(failwell.on_end(steps, case.task("ended")), app=lab.app)
        assert failwell.cancel(result)
        proxy.cut()
        lab.worker(pool="solo", settings={"failwell_backend": proxy.through(url)})
        wait_for(lambda: case.names("done") == ["X", "b"])
        proxy.heal()
        run = lab.seen(result, lambda run: run.state == "succeeded")
        told = [call["summary"]["state"] for call in case.wait("ended", 2)]
        assert told == ["cancelled", "succeeded"]
        assert "A cancel did not hold: its steps ran while the journal was away." in run.notes
        assert run.steps[0].notes == ["It finished late, after it had been given up."]


@pytest.mark.parametrize(
    ("broker", "pool"), [("redis", "prefork"), ("redis", "solo"), ("rabbitmq", "prefork")]
)
def test_a_cancel_holds_through_an_outage_but_its_resume_runs(request, redis_server, broker, pool):
    urls = request.getfixturevalue(f"{broker}_server").fresh(), redis_server.fresh()
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*urls, failwell_backend=url) as lab:
        through = {"failwell_backend": proxy.through(url)}
        worker = lab.worker(pool=pool, settings=through, args=["-Q", "idle"])
        plain = lab.worker(install=False, pool="solo", args=["-Q", "idle"])
        case, control = lab.case(), lab.app.control
        wait_for(lambda: len(control.ping(limit=2)) == 2)  # They listen a moment after "ready".
        result = failwell.start(case.step("a") | case.step("b"), app=lab.app)
        assert failwell.cancel(result)
        assert len(control.ping(timeout=60, limit=2)) == 2  # So they have had the broadcast.
        proxy.cut()
        control.add_consumer("celery", destination=[worker.name])
        wait_for(lambda: "is dropped" in worker.log() or case.names("start"))
        assert (case.names("start"), "ERROR" in plain.log()) == ([], False)
        assert lab.resume(result).get(timeout=30) == "b(a())"
        proxy.heal()
        run = lab.ended(result)
        assert (run.state, case.names("start")) == ("succeeded", ["a", "b"])
        assert "finished late" not in str(run)


def test_a_cancel_does_not_wait_for_a_broker_that_is_away(redis_server):
    broker = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(proxy.through(broker), redis_server.fresh()) as lab:
        result = failwell.start(lab.case().step("a"), app=lab.app)
        proxy.cut()
        assert lab.cancel(result)
        assert lab.report(result).state == "cancelled"


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_member_that_ran_past_a_cancel_counts_after_a_resume(servers, redis_server, names):
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        case = lab.case()
        header = [chain(case.steps(names)), case.step("s")]
        result = failwell.start(chord(header, case.step("z")), app=lab.app)
        assert failwell.cancel(result)
        proxy.cut()
        lab.worker(pool="solo", settings={"failwell_backend": proxy.through(url)})
        case.wait("after_return", len(names) + 1)
        proxy.heal()
        replayed = {"a": "cancelled", "s": "cancelled", "z": "skipped"}
        replayed |= dict.fromkeys(names[1:], "succeeded")
        lab.seen(result, lambda run: (run.state, case.states(run)) == ("cancelled", replayed))
        done = {case.id(name): f"{name}()" for name in "as"}
        value = "b(a())" if names == "ab" else "c(b(a()))"
        assert lab.resume(result, done=done).get(timeout=30) == f"z([{value}, s()])"
        assert (lab.ended(result).state, case.names("start")) == ("succeeded", [*names, *"sz"])


def test_a_handler_that_has_run_is_not_sent_again(servers):
    """The second copy could arrive in an outage, when nothing would drop it."""
    with Lab(*servers("redis")) as lab:
        victim = lab.worker(pool="solo", settings={"lab_die": "after a handler"})
        case, context = lab.case(), lab.app.failwell_context
        result = failwell.on_end(case.step("a"), case.task("ended")).delay()
        wait_for(lambda: not victim.alive())
        unsent = context.store.load(lab.report(result).id)
        assert unsent.each("o:")
        with lab.worker(pool="solo"):
            case.wait("ended")
        lab.app.control.purge()
        finish.send_handlers(context, context.store, unsent, *jobs.pending(unsent), again=True)
        assert lab.app.control.purge() == 0


class TestRollingDeploy:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, servers):
        with Lab(*servers("redis")) as lab:
            lab.worker(args=["-Q", "celery"])
            lab.worker(install=False, pool="solo", args=["-Q", "old"])
            yield lab

    def plain_case(self, lab):
        case = lab.case()
        case.app = lab.new_app(install=False)
        return case

    def test_a_chain_from_a_process_without_failwell(self, lab):
        case = self.plain_case(lab)
        result = (case.step("a") | case.step("X", "exception") | group(case.steps("bc"))).delay()
        with pytest.raises(Boom):
            result.get(timeout=30)
        assert lab.ended(result.id).counts == {"succeeded": 1, "failed": 1, "skipped": 2}
        case.mend()
        assert lab.resume(result.id).get(timeout=30) == ["b(X(a()))", "c(X(a()))"]

    def test_a_chord_from_a_process_without_failwell_is_one_run(self, lab):
        case = self.plain_case(lab)
        inner = chord([case.step("s"), case.step("X", "exception")], case.step("b"))
        late = case.step("t").set(countdown=1) | case.step("u")
        result = chord([inner, late], case.step("c")).on_error(case.errback()).delay()
        with pytest.raises(ChordError):
            case.result("c").get(timeout=30)
        run = lab.ended(result.id)
        assert run.counts == {"succeeded": 3, "failed": 1, "skipped": 2}
        assert len(case.events("errback")) == 1
        case.mend()
        assert lab.resume(run.id).get(timeout=30) == "c([b([s(), X()]), u(t())])"
        assert lab.ended(run.id).state == "succeeded"

    def test_an_id_that_is_used_again_runs_again(self, lab):
        case = self.plain_case(lab)
        for count in (1, 2):
            case.step("a").delay()
            case.wait("done", count)
            assert lab.ended(case.id("a")).state == "succeeded"

    def test_a_worker_without_failwell_runs_our_messages(self, lab):
        case = lab.case()
        old = failwell.allow_failure(case.step("b")).set(queue="old")
        result = (case.step("a") | old | case.step("c")).delay()
        assert result.get(timeout=30) == "c(b(a()))"
        run = lab.ended(result)
        assert (run.state, run.counts, run.gaps) == ("succeeded", {"succeeded": 3}, True)


@pytest.mark.expects_log("has failed. Nothing happened")
def test_a_run_that_stays_silent_fails_with_its_errback_and_resumes(servers):
    with Lab(*servers("redis"), failwell_keep_silent_for="1s") as lab:
        worker = lab.worker(pool="threads", args=["-Q", "celery"])
        case = lab.case()
        unheard = case.step("b").set(queue="nobody")
        silent = (case.step("a") | unheard | case.step("c")).on_error(case.errback()).delay()
        waiting = case.step("later").apply_async(countdown=3600)
        lab.seen(waiting)
        with pytest.raises(failwell.FailwellError, match="failwell_keep_silent_for"):
            silent.get(timeout=30)
        assert case.states(lab.ended(silent)) == {"a": "succeeded", "b": "failed", "c": "skipped"}
        assert (lab.report(waiting).state, len(case.events("errback"))) == ("running", 1)
        resumed = lab.resume(silent)
        lab.app.control.add_consumer("nobody", destination=[worker.name])
        assert resumed.get(timeout=30) == "c(b(a()))"
        assert (case.names("start"), len(case.events("errback"))) == (["a", "b", "c"], 1)
