"""What the test worker runs, in which order, and what it leaves behind."""

import bdb
import logging
import signal
import socket
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
from celery import Celery, Task, chord, current_app, group, signals
from celery.exceptions import ChordError, Ignore, TaskRevokedError
from celery.exceptions import TimeoutError as ResultTimeout
from celery.worker import state as worker_state
from kombu.exceptions import EncodeError

import failwell
from apps.in_memory import build
from failwell.testing import Endless, Worker
from lab import Lab
from support.ports import HOST, free_port

pytestmark = pytest.mark.worker


def test_nothing_runs_until_it_is_asked_for(shop, worker):
    result = (shop.add.s(1, 2) | shop.echo.s()).delay()
    assert (result.state, worker.ran) == ("PENDING", [])
    assert worker.step().args == (1, 2)
    assert shop.seen == []
    assert result.get() == 3
    assert worker.ran == ["add", "echo"]
    assert worker.step() is None


def test_tasks_run_in_the_tests_thread(shop, worker):
    task = shop.task(lambda: threading.current_thread().ident)
    assert task.delay().get() == threading.get_ident()


def test_a_chords_error_comes_from_get_and_its_errback_runs(shop, worker):
    body = shop.echo.s().on_error(shop.errback.s())
    result = chord([shop.add.s(1), shop.crash.s()], body).delay()
    with pytest.raises(ChordError) as caught:
        result.get()
    assert isinstance(caught.value.__cause__, ValueError)
    assert [type(error) for error in shop.seen] == [ChordError]
    assert worker.ran == ["add", "crash", "errback"]


def test_arguments_and_results_are_serialised(shop, worker):
    shop.echo.delay((1, {2: 3})).get()
    assert shop.seen == [[1, {"2": 3}]]
    with pytest.raises(EncodeError):
        shop.echo.delay(object())
    with pytest.raises(EncodeError):
        shop.task(lambda: {1}).delay().get()


def test_a_serializer_that_the_app_does_not_accept_is_refused(shop, worker):
    with pytest.raises(Exception, match="untrusted content"):
        shop.echo.apply_async((1,), serializer="pickle").get()
    assert shop.seen == []


@pytest.mark.parametrize("settings", [{"task_protocol": 1}, {"task_compression": "gzip"}])
def test_other_forms_of_message(settings):
    shop = build(task_send_sent_event=True, **settings)
    with Worker(shop.app) as worker:
        assert (shop.add.s(1, 2) | shop.add.s(4)).delay().get() == 7
    assert worker.ran == ["add", "add"]


def test_every_queue_is_served():
    shop = build(task_routes={"add": {"queue": "sums"}})
    with Worker(shop.app) as worker:
        (shop.add.s(1) | shop.echo.s()).delay().get()
    assert [call.queue for call in worker.calls] == ["sums", "celery"]


def test_countdowns_keep_their_order(shop, worker):
    day = 86400
    (shop.echo.si("a").set(countdown=day) | shop.echo.si("c").set(countdown=day)).delay()
    shop.echo.apply_async(("b",), countdown=1.5 * day)
    shop.echo.apply_async(("d",), eta=shop.app.now() + timedelta(days=3))
    shop.echo.delay("now")
    worker.drain(seconds=day)
    assert shop.seen == ["now", "a"]
    worker.drain()
    assert shop.seen == ["now", "a", "b", "c", "d"]


def test_retry_delays_show_on_the_workers_clock(shop, worker):
    @shop.task(autoretry_for=(OSError,), retry_backoff=100, retry_jitter=False, max_retries=3)
    def flaky():
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        flaky.delay().get(timeout=1)
    first = worker.calls[0].at
    waited = [(call.retries, (call.at - first).total_seconds()) for call in worker.calls]
    assert waited == [(0, 0), (1, 100), (2, 300), (3, 700)]


def test_a_message_expires_by_the_workers_clock(shop, worker):
    late = shop.echo.apply_async(("late",), countdown=600, expires=300)
    shop.echo.apply_async(("in time",), countdown=600, expires=900)
    with pytest.raises(TaskRevokedError, match="expired"):
        late.get()
    with pytest.raises(failwell.CannotResume, match="expire"):
        failwell.resume(late)
    assert failwell.resume(late, rerun_expired=True).get() == "late"
    assert shop.seen == ["in time", "late"]


def test_a_slow_test_lets_no_message_expire(shop, worker):
    shop.task(lambda: time.sleep(0.05)).delay()
    assert shop.add.apply_async((1,), expires=0.01).get() == 1


def test_a_resume_reads_expires_by_the_workers_clock(shop, worker):
    worker.fail(shop.add)
    failed = shop.add.apply_async((1,), expires=60)
    shop.echo.apply_async((1,), countdown=3600)
    worker.drain(seconds=90)
    with pytest.raises(failwell.CannotResume, match="past its expires"):
        failwell.resume(failed)


@pytest.mark.parametrize("how", ["retry", "delay"])
def test_endless_work_ends_in_an_error(shop, how):
    @shop.task(bind=True, max_retries=None)
    def again(self):
        self.retry(countdown=60) if how == "retry" else self.delay()

    with Worker(shop.app, limit=20) as worker:
        again.delay()
        with pytest.raises(Endless, match=r"Task again\[.*max_retries"):
            worker.drain()
        assert len(worker.calls) == 20
        assert group(shop.add.s(1) for _ in range(30)).delay().get() == [1] * 30


def test_get_says_so_when_it_would_hang(shop, worker):
    @shop.task
    def ignore():
        raise Ignore

    with pytest.raises(ResultTimeout, match="nothing left to run"):
        ignore.delay().get()


def test_a_task_may_wait_for_another_only_where_celery_lets_it(shop, worker):
    @shop.task
    def wait(**options):
        return shop.add.delay(1, 2).get(**options)

    with pytest.raises(RuntimeError, match="Never call"):
        wait.delay().get()
    assert wait.delay(disable_sync_subtasks=False).get() == 3


def test_chords_that_only_redis_can_join(shop, worker):
    @shop.task(bind=True)
    def recruit(self):
        self.add_to_chord(shop.add.s(2))
        return 1

    assert chord([recruit.s()], shop.echo.s()).delay().get() == [1, 2]
    silent = shop.task(lambda: 5, ignore_result=True)
    assert chord([silent.s()], shop.echo.s()).delay().get() == [5]


def test_members_added_to_a_chord_have_the_place_that_redis_gives_them(shop, worker):
    @shop.task(bind=True)
    def recruit(self):
        self.add_to_chord(shop.add.s(2))
        self.add_to_chord(shop.add.s(1) | shop.add.s(2), lazy=True).delay()
        return 1

    worker.fail(shop.add, when=lambda call: call.args == (2,))
    result = chord([recruit.s(), shop.add.s(4)], shop.echo.s()).delay()
    with pytest.raises(ChordError):
        result.get()
    assert failwell.resume(result).get() == [1, 2, 3, 4]


def test_a_group_inside_a_chords_header(shop, worker):
    header = [shop.add.s(1) | group(shop.add.s(1), shop.add.s(2)), shop.add.s(4)]
    assert chord(header, shop.echo.s()).delay().get() == [[2, 3], 4]


def test_a_resume_that_completes_a_chord_runs_nothing_yet(shop, worker):
    result = chord([shop.crash.s().set(task_id="bad")], shop.echo.s()).delay()
    worker.drain()
    shop.echo.delay("queued")
    resumed = failwell.resume(result, done={"bad": 1})
    assert shop.seen == []
    assert resumed.get() == [1]


def test_cancel_and_on_end(shop, worker):
    workflow = shop.add.s(1) | shop.add.s(1).set(countdown=60) | shop.add.s(1)
    result = failwell.on_end(workflow, shop.echo.s()).delay()
    worker.drain(seconds=10)
    assert failwell.report(result.id).state == "running"
    assert failwell.cancel(result.id)
    worker.drain()
    assert worker.ran == ["add", "echo"]
    assert [summary["state"] for summary in shop.seen] == ["cancelled"]


def test_the_journal_outlives_a_change_of_settings(shop, worker):
    result = shop.add.delay(1)
    worker.drain()
    shop.app.conf.update(failwell_redact=["pin"])
    assert failwell.report(result).state == "succeeded"


def test_mocks_signals_and_log_levels_may_come_late(shop, worker, caplog):
    shop.add.delay(1).get()
    caplog.set_level(logging.INFO, "celery.app.trace")
    heard = []

    @signals.task_success.connect
    def listen(result, **_):
        heard.append(result)

    try:
        with mock.patch.object(shop.add, "run", return_value=42):
            assert shop.add.delay(1).get() == 42
    finally:
        signals.task_success.disconnect(listen)
    assert heard == [42]
    assert "succeeded" in caplog.text


@pytest.mark.parametrize("error", [bdb.BdbQuit, pytest.fail.Exception, KeyboardInterrupt])
def test_what_the_tests_own_tools_raise_reaches_the_test(shop, worker, error, request):
    # As in a terminal, also if pytest was started in the background.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with mock.patch.object(shop.add, "run", side_effect=error):
        shop.add.delay(1)
        with pytest.raises(error):
            worker.drain()
    assert shop.add.delay(1).get() == 1


def test_an_app_without_failwell_behaves_as_plain_celery():
    shop = build(install=False)
    with Worker(shop.app) as worker:
        assert (shop.add.s(1) | shop.add.s(1)).delay().get() == 2
        worker.expire(shop.add)
        result = (shop.add.s(1) | shop.echo.s()).delay()
        worker.drain()
        assert (result.parent.state, result.state) == ("REVOKED", "PENDING")


@pytest.mark.expects_log(r"is lost: \S+ died")
@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_it_opens_no_connection(scheme):
    nowhere = f"{HOST}:{free_port()}"
    shop = build(
        broker_url=f"{scheme}://{nowhere}",
        result_backend=f"db+postgresql://{nowhere}/results",
        failwell_backend=f"redis://{nowhere}",
    )
    with mock.patch.object(socket.socket, "connect") as connect, Worker(shop.app) as worker:
        worker.lose(shop.add)
        result = chord([shop.add.s(1).set(countdown=5)], shop.echo.s()).delay()
        worker.drain()
        assert failwell.resume(result, rerun_lost=True).get() == [1]
    connect.assert_not_called()


def test_eager_mode_is_off_inside_and_back_afterwards():
    app = Celery("eager", set_as_current=False, broker="memory://")
    app.config_from_object({"CELERY_TASK_ALWAYS_EAGER": True}, namespace="CELERY")

    @app.task(shared=False)
    def task():
        return 1

    with Worker(app):
        assert task.delay().state == "PENDING"
    assert task.delay().state == "SUCCESS"


def test_two_workers_share_nothing(shop):
    before = (current_app.main, Task.__call__, set(worker_state.revoked))
    with Worker(shop.app) as first:
        done = shop.add.delay(1)
        first.drain()
        shop.app.control.revoke("reused")
        shop.echo.delay("left behind")
    assert (current_app.main, Task.__call__, set(worker_state.revoked)) == before
    with Worker(shop.app):
        assert shop.echo.apply_async(("new",), task_id="reused").get() == "new"
        assert shop.app.AsyncResult(done.id).state == "PENDING"
        with pytest.raises(failwell.UnknownRun):
            failwell.report(done.id)
    assert shop.seen == ["new"]


def test_the_app_goes_back_to_its_real_servers(servers):
    with Lab(*servers("redis")) as lab:
        lab.worker(pool="solo")
        for _ in range(2):
            real = lab.case().step("a").delay()
            assert lab.ended(real).steps[0].worker.startswith("worker-")
            with Worker(lab.app) as worker:
                tested = lab.case().step("a").delay()
                assert tested.get() == real.get(60) == "a()"
                assert len(worker.calls) == 1
            with pytest.raises(failwell.UnknownRun):
                lab.report(tested.id)


def test_misuse_names_the_fix(shop, worker):
    with pytest.raises(TypeError, match="needs your Celery app"):
        Worker("proj.celery")
    with pytest.raises(RuntimeError, match="already has a test worker"):
        Worker(shop.app).__enter__()
    with pytest.raises(RuntimeError, match="with Worker"):
        Worker(shop.app).drain()
    with pytest.raises(ValueError, match="Pass a number"):
        worker.drain("1h")
    with pytest.raises(RuntimeError, match="Call this from the test"):
        shop.task(lambda: worker.drain(0)).delay().get()
