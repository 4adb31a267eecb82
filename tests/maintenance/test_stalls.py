"""A run that cannot advance says so. The cases of one fleet are all begun at once."""

import time
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import celery
import pytest
import redis
from celery import chord, group, signals

import failwell
from apps.front_ends.desk import Desk
from failwell.context import AppContext
from failwell.core.canvas import Node
from failwell.core.records import SWEEP, WAITING, Head, Record, StepState, dump
from failwell.engine.stalls.judging import Judge, note
from failwell.engine.stalls.queues import Lookout, Worker, note_consumed
from failwell.maintenance.heartbeat import Heartbeat
from failwell.operate import browse, bulk, doctor
from failwell.operate.batch import choosing
from failwell.operate.bulk import Action
from lab import Lab, rig
from lab.fleet import start_together
from lab.versions import needs_celery
from support import Proxy, Redis, wait_for
from support.journals import claim, close, row

pytestmark = pytest.mark.worker

QUICK = {"failwell_lease": "1s", "failwell_stalled_after": "1.5s"}
RABBITMQ = "rabbitmq+postgres"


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


def look(lab, queue):
    with Lookout(AppContext.of(lab.app)) as lookout:
        return lookout.log(queue)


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


def begin_on_rabbitmq(lab, cases):
    cases.dropped = [
        begin(lab, lambda case: case.step("b", "requeue", "late").set(queue="limited"))
        for _ in range(2 if "lab_delivery_limit" in lab.settings else 0)
    ]
    cases.expired = begin(lab, to("expiring", "silent", expires=0.5))
    cases.unknown = begin(lab, lambda case: lab.app.signature("golang.mail").set(queue="go"))
    purge(lab, "go")


def writing_alerts(lab, **settings):
    return {"imports": ["lab.stalls"], "lab_folder": str(lab.folder), **settings}


@pytest.fixture(scope="module", params=[RABBITMQ, "redis"])
def lab(request, servers):
    has_quorum = request.param == RABBITMQ and celery.VERSION >= (5, 5)
    quorum = {"lab_delivery_limit": 1} if has_quorum else {}
    with Lab(*servers(request.param), **QUICK, **quorum) as lab:
        limited = writing_alerts(lab, task_annotations={"lab.class_based": {"rate_limit": "1/h"}})
        roomy = writing_alerts(lab, worker_prefetch_multiplier=2)
        main = ["-Q", "celery,limited"]
        lab.main, lab.busy, *_ = start_together(
            lab,
            {"pool": "threads", "concurrency": 8, "args": main, "settings": limited},
            {"concurrency": 1, "args": ["-Q", "busy"], "settings": roomy},
            {"pool": "solo", "args": ["-Q", "solo"], "settings": writing_alerts(lab)},
            {"pool": "threads", "args": ["-Q", "plain,shared"], "install": False},
        )
        note_consumed(AppContext.of(lab.app), ["shared"])  # As by a worker that has gone since.
        lab.cases = begin_all(lab)
        if request.param == RABBITMQ:
            begin_on_rabbitmq(lab, lab.cases)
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
    runs = choosing.runs_of(context, cause.id, "resume")
    receipts = [bulk.apply(context, Action("resume", cause=cause.id), run) for run in runs]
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
    alerts = lab.diary.read("alerts", "alert")
    assert [one for one in alerts if one["name"] in ("busy", "solo", "celery", "later")] == []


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


@pytest.mark.parametrize("lab", [RABBITMQ], indirect=True, scope="module")
class TestOnRabbitMQ:
    def test_a_step_that_a_delivery_limit_drops_can_be_resumed_or_cancelled(self, lab):
        needs_celery((5, 5), "quorum queues")
        resumed, cancelled = lab.cases.dropped
        for case in lab.cases.dropped:
            assert stalled(lab, case.sent, "message_gone").queue == "limited"
        resumed.mend()
        assert lab.resume(resumed.sent).get(timeout=30) == "c(b(a()))"
        lab.cancel(cancelled.sent)
        assert lab.report(cancelled.sent).state == "cancelled"

    def test_an_expired_step_that_stores_no_result_ends_its_run(self, lab):
        run = lab.ended(lab.cases.expired.sent, 30)
        assert (run.state, run.cause.error.message[:7]) == ("failed", "expired")
        assert len(lab.cases.expired.events("errback")) == 1

    def test_a_task_that_the_app_lacks_is_no_sign_of_another_service(self, lab):
        assert stalled(lab, lab.cases.unknown.sent, "message_gone").queue == "go"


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


class TestOnARedisOfItsOwn:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls):
        with Redis() as server, Lab(server.url, server.url, **QUICK) as lab:
            lab.client = lab.enter_context(redis.Redis.from_url(server.url))
            limits = {"lab.silent": {"rate_limit": "1/h"}}
            settings = writing_alerts(lab, task_annotations=limits)
            lab.main = lab.worker(args=["-Q", "celery,flowing"], settings=settings)
            lab.case().step("this hour's", task="silent").delay()

            lab.lost = case = lab.case()
            case.app = lab.new_app(failwell_backend=f"sqlite:///{lab.folder}/lost.db")
            failwell.on_end(group(case.steps("st"), app=case.app), case.task("ended")).delay()

            store = AppContext.of(lab.app).store
            plan = {"by": "a", "nodes": [Node("a", "shop.pay", []), Node("b", "shop.ship", ["a"])]}
            store.claim(claim("gappy", fields={"p:a": dump(plan)}, finish_by=SWEEP, lease=1000))
            store.close(close("gappy"))

            foreign = lab.app.signature("golang.mail").set(queue="go")
            lab.foreign = (lab.case().step("a") | foreign).delay()
            assert lab.client.brpop("go", 30)
            yield lab

    def test_a_group_whose_senders_record_is_lost_ends_with_gaps(self, lab):
        [ended] = lab.lost.wait("ended")
        run = lab.report(ended["summary"]["id"])
        assert (run.state, run.counts, run.gaps) == ("succeeded", {"succeeded": 2}, True)

    def test_a_step_whose_sending_went_unrecorded_stalls_and_can_be_cancelled(self, lab):
        assert stalled(lab, "gappy", "unrecorded").step == "b"
        with pytest.raises(failwell.CannotResume, match="no saved message"):
            lab.resume("gappy")
        lab.cancel("gappy")
        assert lab.report("gappy").state == "cancelled"

    def test_a_task_that_the_app_lacks_goes_to_a_service_that_redis_cannot_show(self, lab):
        run = lab.ended(lab.foreign, 30)
        assert (run.state, run.gaps) == ("succeeded", True)

    def test_a_step_sent_by_name_is_saved_only_if_a_worker_says_that_it_may_be(self, lab):
        case, bare = lab.case(), celery.Celery("lab", set_as_current=False)
        bare.conf.update(lab.settings)
        failwell.install(bare)
        lab.callback(rig.close, bare)
        calls = {"lab.step": {"name": "a"}, "lab.charge": {"card": "4242"}, "other": {"pin": "42"}}
        assert bare.tasks.keys().isdisjoint(calls)
        sent, private, unknown = (
            failwell.start(bare.signature(task, (), {"case": case.name, **own}, queue="named"))
            for task, own in calls.items()
        )
        purge(lab, "named")
        consume(lab, "named")
        for result in (private, unknown):
            stalled(lab, result, "message_gone")
            with pytest.raises(failwell.CannotResume, match="may have resumable=False"):
                lab.resume(result)
        stalled(lab, sent, "message_gone")
        assert lab.resume(sent).get(timeout=30) == "a()"

    def test_a_prefetch_is_no_stall_though_its_worker_is_too_busy_to_record_it(self, lab):
        context = AppContext.of(lab.app)
        failwell.start(lab.case().step("a").set(queue="slow-pager"), app=lab.app)
        wait_for(lambda: "slow-pager" in lab.diary.names("alerts", "alert"))
        held = failwell.start(lab.case().step("b", task="silent"), app=lab.app)
        run = context.store.load(lab.report(held).id)
        wait_for(lambda: (log := look(lab, "celery")).has_left(run.now + 100, log.looked - 1500))
        with Lookout(context) as lookout:
            fates = Judge(context, lookout, context.store.load(run.head.id)).judge().fates
        lab.diary.write("alerts", "paged")
        assert fates == {}

        # Once it is recorded, the worker loses its connection, and the broker the message.
        wait_for(lambda: context.store.load(run.head.id).open_attempts()[0][0].status == WAITING)
        lab.client.delete("unacked", "unacked_index")

        def cut_off():
            """Between two polls, redis-py connects again by itself."""
            for client in lab.client.client_list():
                if client["cmd"] == "brpop":
                    lab.client.client_kill_filter(client["id"])
            return "Connection to broker lost" in lab.main.log()

        wait_for(cut_off)
        assert stalled(lab, held, "message_gone").queue == "celery"

    def test_a_message_is_missed_in_a_queue_that_is_never_empty(self, lab):
        traffic, case = lab.case(), lab.case()
        sent, opened = count(), []

        def send():
            traffic.task("step", name="t", gate=f"go{next(sent)}").apply_async(queue="flowing")

        def flow():
            """One in and one out, so that it never drains."""
            if len(traffic.events("done")) >= len(opened):
                send()
                opened.append(f"go{len(opened)}")
                traffic.open(opened[-1])
            return lab.report(lost).stalled

        for _ in range(10):
            send()
        traffic.wait("start", 2)
        low = failwell.start(case.step("low").set(queue="flowing", priority=9), app=lab.app)
        lost = failwell.start(case.step("b").set(queue="flowing"), app=lab.app)
        assert case.id("b").encode() in lab.client.lpop("flowing")
        assert wait_for(flow).reason == "message_gone"
        assert (look(lab, "flowing").depth > 0, lab.report(low).stalled) == (True, None)
        purge(lab, "flowing")
        for number in range(next(sent)):
            traffic.open(f"go{number}")

    def test_many_runs_cost_the_broker_no_more_calls_than_one(self, lab):
        def looks():
            calls = lab.client.info("commandstats").get("cmdstat_lindex", {}).get("calls", 0)
            return calls // 19, AppContext.of(lab.app).store.now()

        context, case = AppContext.of(lab.app), lab.case()
        (before, began), step = looks(), case.task("silent", name="b").set(queue="crowded")
        for _ in range(300):
            failwell.start(step.clone(), app=lab.app)
        wait_for(
            lambda: [c for c in browse.causes(context) if (c.place, c.runs) == ("crowded", 300)]
        )
        after, ended = looks()
        queues, interval = len(lab.client.hkeys("failwell:lab:memos:queue")), 1500 / 8
        assert 0 < after - before <= min(150, queues * ((ended - began) / interval + 1))

        # They leave the cause as soon as it is a backlog, though none of them has moved.
        consume(lab, "crowded")
        wait_for(lambda: "crowded" not in stalled_queues(lab))
        assert len(case.names("start")) <= 1


class TestLooking:
    """With no worker, since only what a look makes of a queue is in question."""

    @pytest.fixture
    def lab(self, servers):
        with Lab(*servers("redis"), **QUICK, worker_enable_remote_control=False) as lab:
            lab.client = lab.enter_context(redis.Redis.from_url(lab.settings["broker_url"]))
            lab.client.lpush("celery", "one", "two")
            yield lab

    def test_an_earlier_look_ends_no_stall(self, lab):
        context = AppContext.of(lab.app)
        sent = failwell.start(lab.case().step("a").set(queue="nobody"), app=lab.app)
        with Lookout(context) as slow:
            assert slow.log("nobody").depth == 1
            stalled(lab, sent, "no_consumer")
            run = context.store.load(lab.report(sent).id)
            assert [*Judge(context, slow, run).judge().fates.values()] == ["no_consumer"]

    def test_it_fails_over_to_the_brokers_next_server(self, lab):
        with Redis() as gone:
            urls = f"{gone.url};{lab.settings['broker_url']}"
        lab.app = lab.new_app(name="failing-over", broker_url=urls)
        assert look(lab, "celery").depth == 2

    def test_a_message_may_wait_at_the_server_that_it_was_sent_to(self, lab, redis_server):
        lab.app = lab.new_app(broker_read_url=redis_server.fresh())
        assert look(lab, "celery").depth == 2

    def test_a_queue_that_cannot_be_read_hides_no_other(self, lab):
        lab.client.set("refused", "no list")
        lab.app = lab.new_app(name="refused")
        assert (look(lab, "refused"), look(lab, "celery").depth) == (None, 2)

    @pytest.mark.parametrize("name", ["theirs\x06\x165", "theirs:5"], ids=["steps", "separator"])
    def test_a_message_may_wait_at_a_priority_that_only_another_service_has(self, lab, name):
        lab.client.lpush(name, "retried there")
        lab.client.set("theirs:7", "no list")
        log = look(lab, "theirs")
        assert (log.depth, log.emptied) == (1, [])

    @pytest.mark.parametrize(("priority", "passed"), [(0, True), (6, False)])
    def test_urgent_messages_that_another_service_takes_pass_no_other(self, lab, priority, passed):
        lab.app = lab.new_app(task_default_priority=priority)
        name = "theirs" if priority else "theirs\x06\x169"
        lab.client.lpush("theirs\x06\x166", "waiting")

        def look_again():
            last = look(lab, "theirs").looked
            return wait_for(lambda: (log := look(lab, "theirs")).looked > last and log)

        look_again()
        lab.client.lpush(name, "one", "two")
        look_again()
        lab.client.delete(name)
        assert bool(look_again().passed) is passed

    def test_no_message_has_left_while_a_busy_solo_worker_may_have_it_unread(self, lab):
        store, taken = AppContext.of(lab.app).store, count()

        def passed():
            about = {"name": "solo", "queues": {"celery": next(taken)}, "deaf_at": 1}
            store.beat("solo", dump(about), 60_000)
            return look(lab, "celery")

        store.claim(claim("long", owner="solo.1", lease=60_000))
        assert (
            wait_for(lambda: (log := passed()) and (log.owed <= 0 or log.passed) and log).passed
            == []
        )
        store.close(close("long", owner="solo.1"))
        wait_for(lambda: passed().passed)

    def left_long_ago(self, lab):
        """A run whose one message some worker has taken, and not told the journal of."""
        context = AppContext.of(lab.app)
        result = failwell.start(lab.case().step("a").set(queue="taken"), app=lab.app)
        run = context.store.load(lab.report(result).id)
        lab.client.delete("taken")
        wait_for(lambda: (log := look(lab, "taken")).has_left(run.now + 100, log.looked - 1500))

        def fates():
            with Lookout(context) as lookout:
                return [*Judge(context, lookout, run).judge().fates.values()]

        assert fates() == ["message_gone"]
        return run, fates

    def test_a_message_is_not_gone_if_a_worker_has_told_of_it_since_its_run_was_read(self, lab):
        run, fates = self.left_long_ago(lab)
        [(_, step)] = run.open_attempts()
        AppContext.of(lab.app).store.claim(claim(run.head.id, step.step_key, waiting=True))
        assert fates() == []

    def test_nor_if_a_solo_worker_has_become_busy_since_its_queue_was_seen_empty(self, lab):
        store, about = AppContext.of(lab.app).store, {"queues": {"taken": 0}, "deaf_at": 1}
        store.beat("solo", dump({"name": "solo", **about}), 60_000)
        _, fates = self.left_long_ago(lab)
        store.claim(claim("long", owner="solo.1"))
        assert fates() == []
        # Its lease runs out, which is no proof that it has died.
        store.beat("solo", "{}", 0)
        looked = look(lab, "taken").looked
        wait_for(lambda: look(lab, "taken").looked > looked + 500)
        assert (fates(), look(lab, "taken").emptied[-1][0] <= looked) == ([], True)
        store.close(close("long", owner="solo.1"))
        assert fates() == ["message_gone"]

    def fleet(self, lab, queue):
        """Gives a look at the queue once the named workers are silent, each with a step."""
        store, taken = AppContext.of(lab.app).store, count()
        for name in "xy":
            store.claim(claim(name, owner=f"{name}.1", lease=1))

        def look_without(silent):
            about = dump({"name": "", "queues": {queue: next(taken)}})
            for name in "xy":
                store.beat(name, about, 0 if name in silent else 60_000)
            now = store.now()
            return wait_for(lambda: (log := look(lab, queue)).looked > now and log)

        look_without("")
        return look_without

    @pytest.mark.parametrize("queue", ["empty", "celery"], ids=["emptied", "passed"])
    def test_a_message_leaves_though_some_worker_is_always_silent(self, lab, queue):
        look_without = self.fleet(lab, queue)
        sent = look_without("x").looked
        for _ in range(6):
            assert not (log := look_without("x")).has_left(sent, log.looked)
        assert any(
            (log := look_without(name)).has_left(sent, log.looked) for name in "yxyxyxyxyxyxyxyx"
        )

    def test_but_not_if_it_may_have_gone_from_a_dead_worker_to_a_silent_one(self, lab):
        look_without = self.fleet(lab, "empty")
        sent = look_without("x").looked - 1
        look_without("xy")
        AppContext.of(lab.app).store.close(close("x", owner="x.1"))
        assert not (log := look_without("xy")).has_left(sent, log.looked)
        assert (log := look_without("x")).has_left(sent, log.looked)

    def test_a_worker_that_fell_silent_long_after_a_message_left_hides_no_stall(self, lab):
        look_without = self.fleet(lab, "taken")
        _, fates = self.left_long_ago(lab)
        since = look_without("x").looked
        wait_for(lambda: look(lab, "taken").looked > since + 500)
        assert fates() == ["message_gone"]

    def test_a_worker_that_fell_silent_soon_after_does(self, lab):
        context, look_without = AppContext.of(lab.app), self.fleet(lab, "taken")
        result = failwell.start(lab.case().step("a").set(queue="taken"), app=lab.app)
        run = context.store.load(lab.report(result).id)
        lab.client.delete("taken")
        wait_for(lambda: context.store.now() > run.now + 400)
        assert (log := look(lab, "taken")).has_left(run.now + 100, log.looked)
        look_without("x")
        wait_for(lambda: (log := look(lab, "taken")).has_left(run.now + 100, log.looked - 1500))
        with Lookout(context) as lookout:
            assert Judge(context, lookout, run).judge().fates == {}

    def test_an_outage_of_the_broker_does_not_begin_the_wait_again(self, lab):
        context = AppContext.of(lab.app)
        result = failwell.start(lab.case().step("a").set(queue="away"), app=lab.app)
        run = context.store.load(lab.report(result).id)
        [(_, step)] = run.open_attempts()
        at_a_dead_worker = claim(run.head.id, step.step_key, waiting=True)
        at_a_dead_worker.record = step.dump()
        context.store.claim(at_a_dead_worker)

        def judge():
            with Lookout(context) as lookout:
                latest = context.store.load(run.head.id)
                note(context, latest, found := Judge(context, lookout, latest).judge())
            return found.since

        since = judge()
        lab.client.set("away", "no list")
        wait_for(lambda: look(lab, "away") is None)
        assert judge() == since != {}

    def test_a_heartbeats_own_process_says_when_its_worker_has_fallen_behind(self, lab):
        context = AppContext.of(lab.app)
        heartbeat = Heartbeat(context.journal.location, "lab", "stuck", {"name": "stuck"}, 1)
        with heartbeat.spawn_helper() as helper:
            heartbeat.note({"behind_at": time.monotonic() + 0.2}, helper)
            wait_for(lambda: Worker.load(context.store.workers().get("stuck", "")).behind, 20)

    def test_a_wide_group_has_not_left_a_queue_that_was_empty_while_start_sent_it(self, lab):
        def before_the_first(**_):
            signals.before_task_publish.disconnect(before_the_first)
            recorded = AppContext.of(lab.app).store.now()
            wait_for(lambda: look(lab, "wide").emptied[-1][0] > recorded)

        members = [one.set(queue="wide") for one in lab.case().steps(map(str, range(300)))]
        signals.before_task_publish.connect(before_the_first)
        result = failwell.start(group(members, app=lab.app), app=lab.app)
        assert lab.seen(result, lambda run: run.stalled).stalled.reason == "no_consumer"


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
        assert "Cancelling run" in desk.type("cancel", second.id).stdout
        page = f"/runs/{desk.report(first).id}"
        assert f'action="{page}/resume"' in client.get(page).text
        resumed = desk.type("resume", "--cause", cause["id"], "--yes")
        assert ("Resume of 1 run" in resumed.stdout, "No worker" in resumed.stderr) == (True, True)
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
