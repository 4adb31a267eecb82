"""A run that cannot advance says so. The cases of one fleet are all begun at once."""

import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import redis
from celery import chord, group

import failwell
from apps.front_ends.desk import Desk
from failwell.context import AppContext
from failwell.core.canvas import Node
from failwell.core.records import SWEEP, Head, Record, StepState, dump
from failwell.engine.stalls.queues import Lookout, note_consumed
from failwell.operate import browse, bulk, doctor
from failwell.operate.bulk import Action
from lab import Lab
from support import Proxy, Redis, wait_for
from support.journals import claim, close, row

pytestmark = pytest.mark.worker

QUICK = {"failwell_lease": "1s", "failwell_stalled_after": "1.5s"}


def stalled(lab, result, reason):
    return lab.seen(result, lambda run: run.stalled and run.stalled.reason == reason, 30).stalled


def purge(lab, queue):
    with lab.app.connection_for_write() as connection:
        lab.app.amqp.queues[queue](connection.default_channel).declare()
        wait_for(
            lambda: connection.default_channel.queue_purge(queue), what=f"a message in {queue}"
        )


def consume(lab, queue):
    lab.app.control.add_consumer(queue, destination=[lab.main.name])


def stalled_queues(lab):
    causes = browse.causes(AppContext.of(lab.app))
    return {cause.place for cause in causes if cause.kind == "stalled"}


def begin(lab, middle):
    """A chain whose second step is the one in question."""
    case = lab.case()
    workflow = (case.step("a") | middle(case) | case.step("c")).on_error(case.errback())
    case.sent = workflow.delay()
    return case


def to(queue, task="step", **options):
    return lambda case: case.step("b", task=task).set(queue=queue, **options)


def begin_all(lab):
    cases = SimpleNamespace(blocker=lab.case(), member=lab.case(), foreign=lab.case())
    cases.blocker.step("long", gate="go").apply_async(queue="busy")
    cases.blocker.wait_started("long")
    cases.blocker.step("deaf", gate="go").apply_async(queue="solo")
    cases.blocker.wait_started("deaf")
    cases.backlog = [begin(lab, to("busy")) for _ in range(4)] + [begin(lab, to("solo"))]
    cases.backlog += [begin(lab, to("celery", "class_based")) for _ in range(3)]
    cases.backlog.append(begin(lab, to("later", countdown=3600)))
    cases.unheard, cases.purged = begin(lab, to("nobody")), begin(lab, to("purged"))
    cases.cancelled = begin(lab, to("cancelled"))
    case = cases.member
    header = [case.step("a"), case.step("b").set(queue="member")]
    case.sent = chord(header, case.step("c")).delay()
    case = cases.foreign
    last = case.step("b", task="silent").set(queue="plain")
    case.sent = (case.step("a") | last).on_error(case.errback()).delay()
    cases.slow = case = lab.case()
    last = case.step("b", task="silent", gate="go").set(queue="plain")
    case.sent = (case.step("a") | last).delay()
    cases.shared = case = lab.case()
    case.sent = (case.step("a") | case.step("b", task="silent").set(queue="shared")).delay()
    purge(lab, "purged")
    purge(lab, "member")
    return cases


@pytest.fixture(scope="module", params=["redis", "rabbitmq+postgres"])
def lab(request, servers):
    with Lab(*servers(request.param), **QUICK) as lab:
        limited = {"lab.class_based": {"rate_limit": "1/h"}}
        own = {"imports": ["lab.stalls"], "lab_folder": str(lab.folder)}
        lab.main = lab.worker(
            pool="threads",
            concurrency=8,
            args=["-Q", "celery"],
            settings=own | {"task_annotations": limited},
        )
        lab.busy = lab.worker(
            concurrency=1, args=["-Q", "busy"], settings=own | {"worker_prefetch_multiplier": 2}
        )
        lab.worker(pool="solo", args=["-Q", "solo"], settings=own)
        lab.worker(install=False, pool="threads", args=["-Q", "plain,shared"])
        note_consumed(AppContext.of(lab.app), ["shared"])  # As by a worker that has gone since.
        lab.cases = begin_all(lab)
        yield lab
        lab.cases.slow.open()
        lab.cases.blocker.open()


def test_a_queue_with_no_consumer_stalls_its_run_until_it_has_one(lab):
    case = lab.cases.unheard
    stall = stalled(lab, case.sent, "no_consumer")
    assert (stall.step, stall.task, stall.queue) == (case.id("b"), "lab.step", "nobody")
    run = lab.report(case.sent)
    assert (run.state, run.as_dict()["stalled"]["queue"]) == ("running", "nobody")
    assert "nothing consumes the queue 'nobody'" in str(run)
    wait_for(lambda: "nobody" in lab.diary.names("alerts", "alert"))
    assert "nobody" in stalled_queues(lab)
    assert "'nobody' holds 1 message" in str(doctor.examine(AppContext.of(lab.app)))
    # Its first copy is still there, so this makes two.
    resumed = lab.resume(case.sent)
    consume(lab, "nobody")
    assert resumed.get(timeout=30) == "c(b(a()))"
    wait_for(lambda: f"[{case.id('b')}] is dropped" in lab.main.log())
    assert (lab.ended(case.sent).state, case.names("start")) == ("succeeded", ["a", "b", "c"])
    assert "nobody" not in stalled_queues(lab)


def test_a_purged_step_is_sent_again_only_by_a_resume_of_its_cause(lab):
    case, context = lab.cases.purged, AppContext.of(lab.app)
    stalled(lab, case.sent, "message_gone")
    consume(lab, "purged")
    with pytest.raises(failwell.CannotResume, match="Cancel it, and then"):
        lab.resume(case.sent, done={case.id("b"): 1})
    [cause] = [one for one in browse.causes(context) if one.place == "purged"]
    [listed] = browse.runs(context, browse.Filter(cause=cause.id))
    assert listed.why == "MessageGone: its message is gone from the queue 'purged'"
    assert case.names("start") == ["a"]
    runs = bulk.runs_of(context, cause.id, "resume")
    receipts = bulk.carry_out(context, Action("resume", cause=cause.id), runs, threading.Event())
    assert [receipt.result for receipt in receipts] == ["done"]
    assert case.sent.get(timeout=30) == "c(b(a()))"
    assert (lab.ended(case.sent).resumes, case.events("errback")) == (1, [])


def test_a_chord_whose_member_is_gone_is_stalled_even_while_it_polls(lab):
    case = lab.cases.member
    assert stalled(lab, case.sent, "message_gone").step == case.id("b")
    lab.cancel(case.sent)
    assert lab.ended(case.sent, 10).state == "cancelled"
    consume(lab, "member")
    assert lab.resume(case.sent).get(timeout=30) == "c([a(), b()])"


def test_a_cancel_ends_a_stalled_run_at_once(lab):
    case = lab.cases.cancelled
    stalled(lab, case.sent, "no_consumer")
    lab.cancel(case.sent)
    run = lab.report(case.sent)
    assert (run.state, run.stalled, case.result("c").state) == ("cancelled", None, "REVOKED")
    assert "cancelled" not in stalled_queues(lab)


def test_a_step_that_another_service_took_ends_its_run_with_a_note(lab):
    case = lab.cases.foreign
    run = lab.ended(case.sent, 30)
    assert (run.state, run.gaps, case.names("done")) == ("succeeded", True, ["a", "b"])
    assert "went to another service, through the queue 'plain'" in run.notes[0]
    assert "plain" not in lab.diary.names("alerts", "alert")


def test_a_backlog_a_prefetch_a_rate_limit_and_an_eta_are_no_stall(lab):
    # These were sent before it.
    stalled(lab, lab.cases.shared.sent, "message_gone")
    waiting = [case for case in lab.cases.backlog if case.names("start") == ["a"]]
    assert len(waiting) >= 8
    assert [lab.report(case.sent).stalled for case in waiting] == [None] * len(waiting)
    assert not {"busy", "solo", "celery", "later"} & {*lab.diary.names("alerts", "alert")}


def test_a_step_that_another_service_is_running_keeps_its_run_open(lab):
    lab.ended(lab.cases.foreign.sent, 30)
    stalled(lab, lab.cases.shared.sent, "message_gone")
    run = lab.report(lab.cases.slow.sent)
    assert (run.state, run.stalled) == ("running", None)


def test_a_step_that_a_plain_worker_may_have_run_is_not_resent_unasked(lab):
    case = lab.cases.shared
    stalled(lab, case.sent, "message_gone")
    with pytest.raises(failwell.CannotResume, match="rerun_lost=True"):
        lab.resume(case.sent)
    assert case.names("done") == ["a", "b"]


@pytest.mark.expects_log("is lost")
def test_what_a_killed_worker_had_prefetched_stalls_with_the_rest_of_its_queue(lab):
    lab.busy.kill()
    for case in lab.cases.backlog[:4]:
        assert lab.seen(case.sent, lambda run: run.stalled, 30).stalled.queue == "busy"
    consume(lab, "busy")
    for case in lab.cases.backlog[:4]:
        with suppress(failwell.CannotResume):  # It may have moved by now.
            lab.resume(case.sent)
        assert (case.sent.get(timeout=30), case.names("start")) == ("c(b(a()))", ["a", "b", "c"])


class TestOnRabbitMQ:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, servers):
        with Lab(*servers("rabbitmq+sqlite"), **QUICK, lab_delivery_limit=1) as lab:
            settings = {"imports": ["lab.stalls"], "lab_folder": str(lab.folder)}
            lab.main = lab.worker(pool="threads", concurrency=4, settings=settings)
            lab.dropped = [
                begin(lab, lambda case: case.step("b", "requeue", "late").set(queue="limited"))
                for _ in range(2)
            ]
            lab.expired = begin(lab, to("nobody", "silent", expires=0.5))
            yield lab

    def test_a_step_that_a_delivery_limit_drops_can_be_resumed_or_cancelled(self, lab):
        resumed, cancelled = lab.dropped
        for case in lab.dropped:
            assert stalled(lab, case.sent, "message_gone").queue == "limited"
        resumed.mend()
        assert lab.resume(resumed.sent).get(timeout=30) == "c(b(a()))"
        lab.cancel(cancelled.sent)
        assert lab.report(cancelled.sent).state == "cancelled"

    def test_an_expired_step_that_stores_no_result_ends_its_run(self, lab):
        run = lab.ended(lab.expired.sent, 30)
        assert (run.state, run.cause.error.message[:7]) == ("failed", "expired")
        assert len(lab.expired.events("errback")) == 1


class TestOnARedisOfItsOwn:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls):
        with Redis() as server, Lab(server.url, server.url, **QUICK) as lab:
            lab.client = lab.enter_context(redis.Redis.from_url(server.url))
            lab.main = lab.worker(
                args=["-Q", "celery,flowing"],
                settings={"task_annotations": {"lab.class_based": {"rate_limit": "20/s"}}},
            )
            yield lab

    def test_a_group_whose_senders_record_is_lost_ends_with_gaps(self, lab):
        case = lab.case()
        case.app = lab.new_app(failwell_backend=f"sqlite:///{lab.folder}/lost.db")
        failwell.on_end(group(case.steps("st"), app=case.app), case.task("ended")).delay()
        [ended] = case.wait("ended")
        run = lab.report(ended["summary"]["id"])
        assert (run.state, run.counts, run.gaps) == ("succeeded", {"succeeded": 2}, True)

    def test_a_step_whose_sending_went_unrecorded_stalls_and_can_be_cancelled(self, lab):
        store = AppContext.of(lab.app).store
        plan = {"by": "a", "nodes": [Node("a", "shop.pay", []), Node("b", "shop.ship", ["a"])]}
        store.claim(claim("gappy", fields={"p:a": dump(plan)}, finish_by=SWEEP, lease=1000))
        store.close(close("gappy"))
        assert stalled(lab, "gappy", "unrecorded").step == "b"
        with pytest.raises(failwell.CannotResume, match="no saved message"):
            lab.resume("gappy")
        lab.cancel("gappy")
        assert lab.report("gappy").state == "cancelled"

    def test_a_task_that_the_app_lacks_goes_to_a_service_that_redis_cannot_show(self, lab):
        case = lab.case()
        result = (case.step("a") | lab.app.signature("golang.mail").set(queue="go")).delay()
        assert lab.client.brpop("go", 30)
        run = lab.ended(result, 30)
        assert (run.state, run.gaps) == ("succeeded", True)

    def test_a_message_is_missed_in_a_queue_that_is_never_empty(self, lab):
        traffic, case = lab.case(), lab.case()
        other = traffic.task("class_based", name="t", gate="go").set(queue="flowing")

        def log():
            with Lookout(AppContext.of(lab.app)) as lookout:
                return lookout.log("flowing")

        for _ in range(10):
            other.delay()
        traffic.wait("start", 2)
        low = failwell.start(case.step("low").set(queue="flowing", priority=9), app=lab.app)
        lost = failwell.start(case.step("b").set(queue="flowing"), app=lab.app)
        assert case.id("b").encode() in lab.client.lpop("flowing")
        wait_for(lambda: log().mark)
        for _ in range(700):
            other.delay()
        traffic.open()
        stalled(lab, lost, "message_gone")
        assert (log().depth > 0, lab.report(low).stalled) == (True, None)
        purge(lab, "flowing")

    def test_many_runs_cost_the_broker_no_more_calls_than_one(self, lab):
        def looks():
            calls = lab.client.info("commandstats").get("cmdstat_lindex", {}).get("calls", 0)
            return calls // 4, AppContext.of(lab.app).store.now()

        context, case = AppContext.of(lab.app), lab.case()
        (before, began), step = looks(), case.task("step", name="b").set(queue="crowded")
        for _ in range(300):
            failwell.start(step.clone(), app=lab.app)
        wait_for(
            lambda: [c for c in browse.causes(context) if (c.place, c.runs) == ("crowded", 300)]
        )
        after, ended = looks()
        queues, interval = len(lab.client.hkeys("failwell:lab:memos:queue")), 1500 / 8
        assert 0 < after - before <= min(150, queues * ((ended - began) / interval + 1))

        # They leave the cause as soon as it is a backlog, though none of them has moved.
        lab.worker(pool="solo", args=["-Q", "crowded"], settings={"task_default_rate_limit": "1/h"})
        wait_for(lambda: "crowded" not in stalled_queues(lab))
        assert len(case.names("start")) <= 1


def test_with_no_worker_alive_whoever_asks_sees_the_stall(servers):
    with Desk(*servers("sqlite"), **QUICK, worker_enable_remote_control=False) as desk:
        first, second = (failwell.start(desk.case().step("a"), app=desk.app) for _ in range(2))
        wait_for(lambda: [cause for cause in desk.causes().values() if cause["runs"] == 2])
        [cause] = desk.causes().values()
        assert (cause["kind"], cause["type"]) == ("stalled", "NoConsumer")
        assert "once a worker consumes 'celery'" in desk.type("show", cause["id"]).stdout
        assert desk.json("show", first.id)["stalled"]["reason"] == "no_consumer"
        assert "nothing consumes the queue" in desk.type("runs", "--cause", cause["id"]).stdout
        assert "'celery' holds 2 messages" in desk.type("doctor", code=1).stdout
        client = desk.client()
        assert "failwell_stalled_runs 2.0" in client.get("/metrics").text
        for page in ("/", f"/causes/{cause['id']}", f"/runs/{desk.report(first).id}"):
            assert "nothing consumes the queue" in client.get(page).text
        assert "Would resume run" in desk.type("resume", first.id, "--dry-run").stdout
        assert "Cancelled run" in desk.type("cancel", second.id).stdout
        assert "Resumed 1 run" in desk.type("resume", "--cause", cause["id"], "--yes").stdout
        assert "'celery' holds 3 messages" in desk.type("doctor", code=1).stdout


def test_a_chords_poll_does_not_break_its_runs_silence():
    steps = {"member": ("lab.step", 0), "poll": ("celery.chord_unlock", 9000)}
    fields = {
        f"a:{key}:0": row(key, "queued", task=task, end=end) for key, (task, end) in steps.items()
    }
    head, states = Head("run", "running", 1000, 9000, "", ""), dict.fromkeys(steps, StepState())
    assert Record(head, 1, 0, False, states, fields, [], set(), now=10_000).silence() == 9000


@pytest.mark.expects_log("is unreachable")
def test_a_message_that_was_prefetched_in_an_outage_is_recorded_after_it(servers, redis_server):
    with Proxy(redis_server) as proxy:
        url = redis_server.fresh()
        with Lab(*servers("redis"), **QUICK, failwell_backend=url) as lab:
            own = {"failwell_backend": proxy.through(url), "worker_prefetch_multiplier": 2}
            worker, case = lab.worker(pool="threads", concurrency=1, settings=own), lab.case()
            case.step("long", gate="go").delay()
            case.wait_started("long")
            proxy.cut()
            result = case.step("b").apply_async(countdown=0.1)
            wait_for(lambda: f"[{result.id}] received" in worker.log())
            proxy.heal()
            assert lab.seen(result, timeout=15).steps[0].state == "pending"
            case.open()
