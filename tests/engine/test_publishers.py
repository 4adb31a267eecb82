"""A group whose publisher never tells the journal how many members it has sent."""

import subprocess
import sys

import pytest
from celery import chord, group
from celery.exceptions import WorkerLostError
from celery.signals import before_task_publish

import failwell
from failwell.engine.joining import will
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


def test_a_dead_publishers_poll_ends(servers):
    """It polls without a pause, so its run never stands still."""
    with Lab(*servers("sqlite"), **SETTINGS, result_chord_retry_interval=0.01) as lab:
        lab.worker(pool="threads", args=["-Q", "celery"])
        [case] = publish(lab, "chord:exit")
        ends_as_lost(case, "b", errbacks=1)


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


def test_a_publisher_knows_how_many_steps_it_starts(lab):
    case = lab.case()
    case.app = app = lab.new_app()

    def step():
        return case.task("step", name="a")

    shapes = [
        group(step(), group(step(), step())),
        group(step() | step(), chord([step(), step()], step())),
        chord([group(step(), step()) | step(), step()], group(step(), step())),
        chord(group(step(), step()), step()),
        group(chord([], group(step(), step())), step()),
    ]
    sent = []

    def note(headers, **_):
        sent.append(headers["id"])

    with Worker(app):
        before_task_publish.connect(note)
        for shape in shapes:
            width, before = will.width(shape), len(sent)
            shape.delay()
            assert width == len(sent) - before, shape
        before_task_publish.disconnect(note)
    assert will.width(group(step() for _ in range(2))) is None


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
