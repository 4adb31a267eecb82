"""Celery's add-ons, each the real package, beside failwell on real workers."""

import sys
import threading
import uuid
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import redis
from celery import chord, group
from celery.exceptions import WorkerLostError
from celery_once import AlreadyQueued
from flower.events import EventsState
from redbeat import RedBeatSchedulerEntry

import failwell
import failwell.testing
from apps.celery_addons.tasks import build
from lab.diary import Diary
from lab.rig import close
from lab.versions import needs_celery
from support import Worker, wait_for
from support.processes import Process, clean_environment

pytestmark = pytest.mark.worker

WAIT = 60
REDBEAT = "redbeat.RedBeatScheduler"


class Rig(ExitStack):
    def __init__(self, url, folder, log_events):
        super().__init__()
        self.diary = Diary(folder)
        self.env = {"ADDONS_URL": url, "ADDONS_FOLDER": str(folder), "TMPDIR": str(folder)}
        self.env["ADDONS_LOG_EVENTS"] = "yes" if log_events else ""
        self.app = build(url, self.diary)
        self.callback(close, self.app)
        self.tasks, self.flower = self.app.tasks, EventsState()

    def worker(self, **options):
        return self.enter_context(Worker("apps.celery_addons.app", env=self.env, **options))

    def beat(self, scheduler):
        command = [sys.executable, "-m", "celery", "-A", "apps.celery_addons.app", "beat"]
        env = clean_environment("CELERY_") | self.env
        env["PYTHONPATH"] = str(Path(__file__).parents[1])
        return Process("beat", [*command, "-S", scheduler], env=env, cwd=self.diary.folder)

    def ended(self, step_id):
        def look():
            with suppress(failwell.UnknownRun):
                run = failwell.report(step_id, app=self.app)
                return run.state != "running" and run

        return wait_for(look, WAIT, f"the end of {step_id}")

    def listen_as_flower(self):
        connection, listening = self.enter_context(self.app.connection()), threading.Event()
        receiver = self.app.events.Receiver(connection, handlers={"*": self.flower.event})
        receiver.on_consume_ready = lambda *_, **__: listening.set()
        thread = threading.Thread(target=receiver.run, daemon=True)
        thread.start()
        self.callback(thread.join, WAIT)
        self.callback(setattr, receiver, "should_stop", True)
        assert listening.wait(WAIT)

    def in_flower(self, result):
        """The task's state there, once it is a final one."""

        def final():
            state = getattr(self.flower.tasks.get(result.id), "state", None)
            return state in ("SUCCESS", "FAILURE", "REVOKED") and state

        return wait_for(final, WAIT, f"Flower to see the end of {result.id}")

    def in_sentry(self, send):
        """The events that a workflow gives rise to."""
        before = len(self.diary.read("all", "sentry"))
        result = send()
        wait_for(lambda: result.ready() and failwell.report(result).state != "running", WAIT)
        # The one pool process has sent all of its events before it runs this.
        self.tasks["act"].delay("succeed").get(WAIT)
        return self.diary.read("all", "sentry")[before:]

    def span_of(self, result):
        [span] = wait_for(lambda: self.diary.read(result.id, "span"), WAIT, "a span")
        return span


@pytest.fixture(scope="module")
def rigs(redis_server, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def start(log_events):
            folder = tmp_path_factory.mktemp("addons")
            rig = stack.enter_context(Rig(redis_server.fresh(), folder, log_events))
            rig.listen_as_flower()
            rig.worker(concurrency=1, args=["-Q", "celery"])
            return rig

        yield start


@pytest.fixture
def rig(request, rigs):
    return rigs(getattr(request, "param", "quiet_logs") == "log_events")


either_way = pytest.mark.parametrize("rig", ["quiet_logs", "log_events"], indirect=True)


@pytest.fixture
def act(rig):
    return rig.tasks["act"]


@pytest.mark.expects_log("stopped: nothing to do", "stopped: AccessRevokedError")
@pytest.mark.parametrize("how", ["stop", "declared"])
@either_way
def test_a_stop_is_no_error_to_any_monitor(rig, act, how):
    step = act.s(how)
    result = step.freeze()
    assert rig.in_sentry(step.delay) == []
    span = rig.span_of(result)
    assert (span["status"], span["events"]) == ("UNSET", [])
    assert rig.in_flower(result) == "REVOKED"


@pytest.mark.expects_log("stopped: nothing to do")
@either_way
def test_sentry_gets_nothing_for_a_stop_in_a_chord(rig, act):
    header = [act.s("stop"), act.s("succeed")]
    assert rig.in_sentry(chord(header, act.si("succeed"), app=rig.app).delay) == []


@either_way
def test_a_failure_is_one_error_to_each_monitor(rig, act):
    step = act.s("fail")
    result = step.freeze()
    [event] = rig.in_sentry((step | act.si("succeed") | act.si("succeed")).delay)
    assert event["types"] == ["ValueError"]
    span = rig.span_of(result)
    assert (span["status"], span["events"]) == ("ERROR", ["exception"])
    assert rig.in_flower(result) == "FAILURE"


def but_celerys(events):
    """Without those from the lines that plain Celery logs too."""
    lines = ("exited with", "Hard time limit", "Chord ")
    return [one for one in events if not any(line in str(one["log"]) for line in lines)]


@either_way
def test_sentry_gets_one_event_for_a_hard_time_limit(rig, act):
    events = but_celerys(rig.in_sentry(act.s("hang").set(time_limit=0.2).delay))
    assert [event["types"] for event in events] == [["TimeLimitExceeded"]]


@either_way
def test_sentry_gets_one_event_for_a_failure_in_a_chord(rig, act):
    header = [act.s("fail"), act.s("succeed")]
    events = but_celerys(rig.in_sentry(chord(header, act.si("succeed"), app=rig.app).delay))
    assert [event["types"] for event in events] == [["ValueError"]]


def test_a_chain_and_its_resume_stay_in_sentrys_trace(rig, act):
    trace = uuid.uuid4().hex
    # Nested, as Sentry sends it.
    first = act.s("succeed").set(headers={"headers": {"sentry-trace": f"{trace}-{trace[:16]}-0"}})
    result = first.freeze()
    events = rig.in_sentry((first | act.si("fail")).delay)
    events += rig.in_sentry(lambda: failwell.resume(result))
    assert [event["trace"] for event in events] == [trace, trace]


@pytest.mark.expects_log(
    r"item \d+ failed: (KeyError|OSError)", "stopped: left out", r"items: \d+ succeeded"
)
@either_way
def test_sentry_gets_one_event_for_each_cause_of_failed_items(rig):
    events = rig.in_sentry(rig.tasks["loop"].delay)
    assert [event["types"] for event in events] == [["KeyError"], ["OSError"]]


@either_way
def test_a_lost_process_is_one_sentry_event_and_ends_in_flower(rig, act):
    step = act.s("die")
    result = step.freeze()
    events = but_celerys(rig.in_sentry(step.delay))
    assert [event["types"] for event in events] == [["WorkerLostError"]]
    assert rig.in_flower(result) == "FAILURE"


@pytest.mark.expects_log(r"is lost: \S+ died")
@either_way
def test_a_lost_worker_is_one_sentry_event_and_ends_in_flower(rig, act):
    doomed = rig.worker(concurrency=1, args=["-Q", "doomed"])
    password = uuid.uuid4().hex
    step = rig.tasks["log_in"].s("hang", password).set(queue="doomed")
    result = step.freeze()

    def send_and_kill():
        # The chord's own error line comes between ours and the end of the rescue.
        chord([act.s("succeed"), step], act.si("succeed"), app=rig.app).delay()
        wait_for(lambda: getattr(rig.flower.tasks.get(result.id), "state", "") == "STARTED")
        wait_for(lambda: rig.diary.read(result.id, "start"))
        doomed.kill()
        # The upkeep tells Flower last.
        assert rig.in_flower(result) == "FAILURE"
        return result

    [event] = but_celerys(rig.in_sentry(send_and_kill))
    assert event["types"] == ["WorkerLostError"]
    assert password not in str(event["errors"])


@pytest.mark.expects_log("stopped: nothing to do")
@pytest.mark.parametrize(
    ("how", "error"), [("stop", failwell.Stopped), ("fail", ValueError), ("die", WorkerLostError)]
)
def test_celery_once_frees_its_lock(rig, how, error):
    once, name = rig.tasks["once"], uuid.uuid4().hex
    result = once.delay(name, how)
    with pytest.raises(AlreadyQueued):
        once.delay(name, "succeed")
    rig.diary.set(name, "go")
    with pytest.raises(error):
        result.get(WAIT)
    # The task's hooks run after its result is stored, and before the worker takes another task.
    rig.tasks["act"].delay("succeed").get(WAIT)
    assert once.delay(name, "succeed").get(WAIT) == "succeed"


def test_celery_once_frees_its_lock_after_a_cancel(rig):
    once, name = rig.tasks["once"], uuid.uuid4().hex
    rig.diary.set(name, "go")
    cancel_while_it_waits(once.apply_async((name, "succeed"), countdown=3600))
    assert once.delay(name, "succeed").get(WAIT) == "succeed"


def cancel_while_it_waits(result):
    def waiting():
        with suppress(failwell.UnknownRun):
            return failwell.report(result)

    wait_for(waiting)
    assert failwell.cancel(result)


@pytest.mark.expects_log("stopped: nothing to do")
@pytest.mark.parametrize(
    "how", ["stop", "cancel", "cancel in the queue", "terminate", "expire", "skip"]
)
def test_celery_singleton_frees_its_lock_without_on_failure(rig, act, how):
    behaviour = {"stop": "stop", "terminate": "hang"}.get(how, "succeed")
    single, args = rig.tasks["single"], (uuid.uuid4().hex, behaviour)
    step = single.si(*args)
    result = step.freeze()
    if how == "cancel":
        step.apply_async(countdown=3600)
        assert single.delay(*args).id == result.id
        cancel_while_it_waits(result)
    elif how == "cancel in the queue":
        failwell.cancel(result)
        step.delay()
    elif how == "terminate":
        step.delay()
        wait_for(lambda: rig.diary.read(result.id, "start"))
        failwell.cancel(result, terminate=True)
        assert rig.ended(result.id).state == "cancelled"
    elif how == "skip":
        failwell.allow_failure(act.s("fail") | step).delay().get(WAIT)
    else:
        step.apply_async(expires=-1 if how == "expire" else None)
    # The one pool process is done with it before it runs this.
    act.delay("succeed").get(WAIT)
    # It expires, so that it does nothing.
    assert single.apply_async(args, expires=-1).id != result.id
    assert rig.diary.read(result.id, "on_failure") == []
    act.delay("succeed").get(WAIT)


def test_celery_batches_runs_its_batch(rig):
    results = [rig.tasks["double"].delay(number) for number in (1, 2, 3)]
    assert [result.get(WAIT) for result in results] == [2, 4, 6]
    assert [batch["numbers"] for batch in rig.diary.read("all", "batch")] == [[1, 2, 3]]


def check_pydantic(reorder):
    needs_celery((5, 5), "Pydantic tasks")
    workflow = reorder.s({"item": "tea", "count": "1"}) | reorder.s()
    assert workflow.delay().get(WAIT) == {"item": "tea", "count": 3}
    with pytest.raises(failwell.Stopped, match="no tea was ordered"):
        reorder.delay({"item": "tea", "count": 0}).get(WAIT)
    invalid = (reorder.s({"item": "tea"}) | group(reorder.s(), reorder.s())).delay()
    with pytest.raises(ValueError, match="count"):
        invalid.get(WAIT)
    wait_for(lambda: failwell.report(invalid).state == "failed")
    assert failwell.report(invalid).cause.error.type == "ValidationError"


@pytest.mark.expects_log("stopped: no tea was ordered")
def test_pydantic_tasks_convert_stop_and_fail(rig):
    check_pydantic(rig.tasks["reorder"])


@pytest.mark.expects_log("stopped: no tea was ordered")
def test_pydantic_and_batches_work_in_the_test_mode(tmp_path):
    diary = Diary(tmp_path)
    app = build("memory://", diary)
    with failwell.testing.Worker(app):
        results = [app.tasks["double"].delay(number) for number in (1, 2, 3, 4)]
        assert [result.get() for result in results] == [2, 4, 6, 8]
        assert [batch["numbers"] for batch in diary.read("all", "batch")] == [[1, 2, 3], [4]]
        check_pydantic(app.tasks["reorder"])


@pytest.mark.expects_log("stopped: nothing is due")
def test_beat_starts_a_run_of_its_own_each_time(rig):
    with rig.beat("celery.beat.PersistentScheduler"):
        wait_for(lambda: len(rig.diary.read("all", "tick")) >= 3, WAIT, "three ticks")
    runs = [rig.ended(tick["id"]) for tick in rig.diary.read("all", "tick")]
    assert {run.state for run in runs} == {"stopped"}
    assert len({run.id for run in runs}) == len(runs)


@pytest.mark.expects_log("stopped: nothing")
class TestRedBeat:
    """Its schedule and lock are in the same Redis database as the journal."""

    @pytest.fixture(scope="class")
    @staticmethod
    def rig(rigs):
        rig = rigs(True)
        with rig.beat(REDBEAT):
            yield rig

    def test_each_tick_is_a_run_that_can_be_resumed(self, rig):
        name, server = uuid.uuid4().hex, redis.Redis.from_url(rig.env["ADDONS_URL"])
        entry = RedBeatSchedulerEntry(name, "bill", 0.5, args=[name], app=rig.app).save()
        definition = server.hget(entry.key, "definition")

        def ticks():
            return [one["id"] for one in rig.diary.read(name, "bill")]

        wait_for(lambda: len(ticks()) >= 3, WAIT, "three ticks")
        lock = server.get("redbeat::lock")
        first, second, third = runs = [rig.ended(one) for one in ticks()[:3]]
        assert [run.cause.error.type for run in runs] == ["ValueError"] * 3
        assert len({run.id for run in runs}) == 3

        rig.diary.set(name, "mended")
        assert failwell.resume(first.id, app=rig.app).get(WAIT) == "succeed"
        failwell.forget(third.id, app=rig.app)
        assert [rig.ended(run.id).state for run in (first, second)] == ["succeeded", "failed"]
        assert [ticks().count(one) for one in ticks()[:3]] == [2, 1, 1]

        seen = len(ticks())
        wait_for(lambda: len(ticks()) > seen, WAIT, "another tick")
        assert rig.ended(ticks()[-1]).state == "succeeded"
        assert lock
        assert (server.get("redbeat::lock"), server.hget(entry.key, "definition")) == (
            lock,
            definition,
        )
        entry.delete()

    @pytest.mark.expects_log(r"is lost: \S+ died")
    @pytest.mark.parametrize(
        ("how", "status"), [("stop", "ok"), ("fail", "error"), ("hang", "error")]
    )
    def test_sentrys_monitor_hears_how_a_tick_ended(self, rig, act, how, status):
        name = uuid.uuid4().hex
        # Sentry monitors no interval under a minute.
        entry = RedBeatSchedulerEntry(name, "act", 3600, args=[how], app=rig.app)
        entry.last_run_at -= timedelta(hours=2)
        entry.options = {"task_id": name, "queue": "doomed" if how == "hang" else "celery"}
        entry.save()
        if how == "hang":
            with rig.worker(pool="solo", args=["-Q", "doomed"]):
                wait_for(lambda: rig.diary.read(name, "start"))
        wait_for(lambda: len(rig.diary.read(name, "check-in")) > 1, WAIT, "the closing check-in")
        act.delay("succeed").get(WAIT)
        check_ins = rig.diary.read(name, "check-in")
        assert [one["status"] for one in check_ins] == ["in_progress", status]
        assert len({one["check_in_id"] for one in check_ins}) == 1
