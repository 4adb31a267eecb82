"""A group whose publisher never tells the journal how many members it has sent."""

import subprocess
import sys

import pytest
import redis
from celery import chord, group
from celery.exceptions import WorkerLostError
from celery.signals import before_task_publish

import failwell
from failwell.core.records import MEMBERS, Head, Record, StepState, dump
from failwell.core.ticket import HEADER, Ticket, packed_in
from failwell.engine.joining import unseen
from failwell.engine.stalls.queues import Lookout, QueueLog
from failwell.store.interface import key
from failwell.testing import Worker
from lab import Lab
from support import wait_for
from support.processes import Process, clean_environment

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log("died part-way", "unlock.* finished late"),
]

SETTINGS = {"failwell_lease": "1s", "failwell_stalled_after": "16s"}


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis"), **SETTINGS) as lab:
        lab.worker(pool="threads", concurrency=3, args=["-Q", "celery"])
        yield lab


def publish(lab, *plans):
    cases = [lab.case() for _ in plans]
    arguments = [f"{case.name}:{plan}" for case, plan in zip(cases, plans, strict=True)]
    env = clean_environment("CELERY_") | lab.environment({"lab_is_worker": False})
    command = [sys.executable, "-m", "lab.publisher", *arguments]
    lab.enter_context(Process("publisher", command, env=env))
    return cases


def ends_as_lost(case, final, errbacks):
    with pytest.raises(WorkerLostError, match="died part-way"):
        case.result(final).get(timeout=60)
    run = case.lab.ended(case.id("s"))
    assert (run.state, run.cause.task, run.cause.state) == ("failed", "celery.group", "lost")
    assert [call["summary"]["state"] for call in case.wait("ended")] == ["failed"]
    assert (case.names("start"), len(case.events("errback"))) == (["s", "t"], errbacks)
    assert case.result("t").state == "SUCCESS"
    with pytest.raises(failwell.CannotResume, match="Start the workflow again"):
        case.lab.resume(run.id, rerun_lost=True)
    return run


def test_a_dead_publishers_run_fails_and_a_slow_ones_does_not(lab):
    plans = ("chord:wait", "chord:die", "group:die", "chord:exit", "chord:wait_and_die")
    slow, killed, killed_group, exited, proven, whole = publish(lab, *plans, "group:die_after")
    ends_as_lost(exited, "b", errbacks=1)
    proven.open()
    with_proof = ends_as_lost(proven, "b", errbacks=1)
    # It died first, but too soon to have a connection that shows it.
    assert ends_as_lost(killed, "b", errbacks=1).ended > with_proof.ended
    ends_as_lost(killed_group, "u", errbacks=0)
    assert [call["summary"]["state"] for call in whole.wait("ended")] == ["succeeded"]
    waiting = lab.app.failwell_context.store.load(lab.seen(slow.id("s")).id)
    wait_for(lambda: lab.app.failwell_context.store.now() - waiting.head.created > 11_000)
    assert not lab.report(slow.id("s")).gaps, "it was taken for dead"
    slow.open()
    assert slow.result("b").get(timeout=30) == "b([s(), t(), u()])"
    assert (lab.ended(slow.id("b")).state, slow.events("errback")) == ("succeeded", [])


class TestWithPolls:
    """A chord polls without a pause, so its run never stands still."""

    @pytest.fixture(scope="class")
    @classmethod
    def cases(cls, servers):
        settings = SETTINGS | {"failwell_stalled_after": "2s", "result_chord_retry_interval": 0.05}
        with Lab(*servers("sqlite"), **settings) as lab:
            lab.worker(pool="threads", args=["-Q", "celery"])
            plans = ["chord:exit", "lazy_group:die_after", "lazy_chord:die", "more_lazy_group:die"]
            plans += ["astray_group:die_after", "astray_chord:die_after"]
            plans += ["away_group:wait_and_die_after"]
            unheard = {"lab_unheard": "unrecorded"}
            with lab.worker(pool="solo", settings=unheard, args=["-Q", "away"]):
                *_, away = cases = publish(lab, *plans)
                away.wait("after_return", 3)
                store = lab.app.failwell_context.store
                created = store.load(lab.seen(away.id("s")).id).head.created
                wait_for(lambda: QueueLog.load(store.memo("queue", key("away"))).ours > created)
                # A solo worker acknowledges only afterwards, and u must not go back to its queue.
                with redis.Redis.from_url(lab.settings["broker_url"]) as broker:
                    wait_for(lambda: away.id("u") not in str(broker.hvals("unacked")))
            away.open()  # Had its publisher died before that worker, u would pass for unsent.
            yield dict(zip(plans, cases, strict=True))

    def stalls(self, case):
        run = case.lab.seen(case.id("s"), lambda run: run.stalled or run.state != "running")
        assert (run.state, run.stalled and run.stalled.task) == ("running", "celery.group")
        assert case.events("errback") + case.events("ended") == []

    @pytest.mark.parametrize("plan", ["chord:exit", "lazy_chord:die"])
    def test_a_dead_publishers_poll_ends(self, cases, plan):
        ends_as_lost(cases[plan], "b", errbacks=1)

    def test_a_generator_that_was_sent_whole_succeeds(self, cases):
        [ended] = cases["lazy_group:die_after"].wait("ended")
        assert ended["summary"]["counts"] == {"succeeded": 3}

    def test_a_generator_of_unknown_length_stalls_and_can_be_cancelled(self, cases):
        self.stalls(case := cases["more_lazy_group:die"])
        case.lab.cancel(case.id("s"))
        assert case.lab.ended(case.id("s")).state == "cancelled"

    def test_a_member_whose_record_went_with_its_worker_is_not_taken_for_unsent(self, cases):
        self.stalls(case := cases["away_group:wait_and_die_after"])
        context, unaware = case.app.failwell_context, unseen.Roster()
        unaware._began -= 3600

        def seems_unsent():
            run = context.store.load(case.lab.report(case.id("s")).id)
            with Lookout(context) as lookout:
                return unseen._broke_off(context, lookout, unaware, run, run.silent_publisher)

        wait_for(seems_unsent, 20, "what would pass for proof, had the worker stayed")
        judged = context.store.now() + 1000
        wait_for(lambda: QueueLog.load(context.store.memo("queue", key("celery"))).looked > judged)
        self.stalls(case)

    def test_a_member_in_a_queue_with_no_consumer_runs_once_there_is_one(self, cases):
        astray = [cases[f"astray_{shape}:die_after"] for shape in ("group", "chord")]
        for case in astray:
            self.stalls(case)
        astray[0].app.control.add_consumer("astray")
        for case in astray:
            assert (case.lab.ended(case.id("s")).state, case.events("errback")) == ("succeeded", [])
        assert astray[1].result("b").get(timeout=30) == "b([s(), t(), u()])"


def test_a_group_from_a_process_without_failwell_ends_after_its_slowest_member(lab):
    """The member's queue has a consumer, which is busy, so no worker has seen its message."""
    with lab.worker(pool="solo", args=["-Q", "busy"]):
        blocker, plain = lab.case(), lab.new_app(install=False)
        blocker.step("a", gate="go").set(queue="busy").delay()
        blocker.wait("start")
        healthy, failing = cases = lab.case(), lab.case()
        for case, fault in zip(cases, (None, "exception"), strict=True):
            case.app = plain
            first = case.step("s", fault) | failwell.on_end(case.step("t"), case.task("ended"))
            group(first, case.step("slow").set(queue="busy"), app=plain).delay()
        healthy.wait("after_return", 2)
        failing.wait("after_return")
        store = lab.app.failwell_context.store
        for case in cases:
            run = lab.seen(case.id("s")).id
            wait_for(lambda run=run: store.load(run).silence() > 3000, what="several sweeps")
            assert (lab.report(run).state, case.events("ended")) == ("running", [])
        blocker.open()
        told = [[call["summary"]["counts"] for call in case.wait("ended")] for case in cases]
    assert told == [[{"succeeded": 3}], [{"failed": 1, "skipped": 1, "succeeded": 1}]]


def test_a_publisher_says_how_many_steps_go_where_before_it_sends_the_last(lab, request):
    case = lab.case()
    case.app = app = lab.new_app(task_routes={"lab.silent": "routed"})

    def step(task="step", **options):
        return case.task(task, name="a").set(**options)

    def lazy(count):
        return (step(queue=f"q{number}") for number in range(count))

    def note(headers, routing_key, **_):
        run = Ticket.unpack(packed_in(headers[HEADER], "lab", headers["id"])).run
        seen.append((app.failwell_context.store.load(run).get(MEMBERS), routing_key))

    def send(shape, **options):
        """Returns what the journal had as the last member went, and where each did go."""
        seen.clear()
        shape.apply_async(**options)
        return seen[-1][0], [queue for _, queue in seen]

    seen = []
    before_task_publish.connect(note)
    request.addfinalizer(lambda: before_task_publish.disconnect(note))
    with Worker(app):
        for options in ({}, {"queue": "given"}):
            for shape in (
                group(step(), group(step("silent"), step(queue="own"))),
                group(step() | step(queue="later"), chord([step(), step()], step(queue="later"))),
                chord([group(step(), step()) | step(), step()], group(step(), step())),
                chord(group(step(), step(queue="own")), step()).set(queue="outer"),
                group(step(), step(queue="own"), queue="outer"),
                app.tasks["lab.step"].chunks([()] * 6, 2).group(),
                group(lazy(6)),
                chord(lazy(6), step()),
                group(step(), group(lazy(6)), chord(lazy(6), step())),
            ):
                told, sent = send(shape, **options)
                assert told == {"width": len(sent), "queues": sorted(set(sent))}, shape
        for detour in (step(countdown=9), chord([], step())):
            assert send(group(step(), detour))[0] == {"width": 2, "queues": []}

    routed = []
    case.app = app = lab.new_app(task_routes=[lambda name, *_, **__: routed.append(name)])
    with Worker(app):
        assert (send(group(step(), step()))[0], len(routed)) == ({"width": 2, "queues": []}, 2)


PATCHED_LATE = """
from failwell.engine.joining.pulse import Pulse
from failwell.engine.start.unsent import settle_later

import gevent.monkey

gevent.monkey.patch_all()
for work in (Pulse(None, "", None).start, lambda: settle_later(None)):
    gevent.joinall([gevent.spawn(work), gevent.spawn(work)], raise_error=True)
"""


def test_two_greenlets_publish_at_once_though_gevent_has_patched_late():
    """As under ``gunicorn --preload``, where a lock made on import blocks the whole process."""
    pytest.importorskip("gevent")
    subprocess.run([sys.executable, "-c", PATCHED_LATE], check=True, timeout=40)


@pytest.mark.parametrize(
    ("members", "gaps"),
    [
        ({"s:0": {"n": 0}, "t:0": {"n": 1}}, False),
        ({"t:0": {"n": 1}}, True),
        ({"s:0": {"n": 0}, "after:0": {"sender": "t:0"}}, True),
        ({"s:0": {"turn": 20, "sender": "s:19"}}, True),
    ],
    ids=["none", "a member", "a sender", "a first attempt"],
)
def test_a_gap_in_the_record_is_no_sign_of_a_member_that_was_never_sent(members, gaps):
    fields = {f"a:{name}": dump({"sender": "p:0"} | one) for name, one in members.items()}
    states = {name.partition(":")[0]: StepState() for name in ("p", *members)}
    run = Record(Head("run", "running", 0, 0, "", ""), 1, 0, False, states, fields, [], set(), 0)
    sent = [one for one in run.attempts.values() if one.sender_key == "p"]
    assert unseen.has_gaps(run, sent) is gaps
