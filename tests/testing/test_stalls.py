"""A test stalls a run with Celery's own ``purge`` and ``cancel_consumer``."""

import pytest

import failwell
from apps.in_memory import build
from failwell.context import AppContext
from failwell.engine import finding
from failwell.engine.stalls import declared
from failwell.retention.tombstones import TombstoneMaker
from failwell.testing import Worker

pytestmark = pytest.mark.worker


def test_a_queue_with_no_consumer_stalls_its_run_after_two_minutes():
    shop = build()
    with Worker(shop.app) as worker:
        shop.app.control.cancel_consumer("sums")
        result = (shop.echo.s(1) | shop.add.s(1).set(queue="sums")).delay()
        worker.drain(seconds=119)
        assert failwell.report(result).stalled is None
        worker.drain()
        stall = failwell.report(result).stalled
        assert (stall.task, stall.queue, stall.reason) == ("add", "sums", "no_consumer")
        resumed = failwell.resume(result)
        shop.app.control.add_consumer("sums")
        assert (resumed.get(), worker.ran) == (2, ["echo", "add"])
        assert failwell.report(result).stalled is None


def test_a_purged_retry_is_resumed_with_its_own_arguments_and_count():
    shop = build()

    @shop.task(bind=True)
    def again(self, value):
        if not self.request.retries:
            raise self.retry(args=[value + 1], countdown=0)
        return value, self.request.retries

    with Worker(shop.app) as worker:
        result = again.delay(1)
        worker.step()
        assert shop.app.control.purge() == 1
        worker.drain()
        assert failwell.report(result).stalled.reason == "message_gone"
        assert failwell.resume(result).get() == [2, 1]
        assert [entry.action for entry in failwell.report(result).history] == ["resume"]


def test_a_handler_whose_message_is_lost_is_stalled_and_resumed():
    shop = build()
    with Worker(shop.app) as worker:
        result = failwell.on_end(shop.add.s(1, 1), shop.echo.s()).delay()
        worker.step()
        assert shop.app.control.purge() == 1
        worker.drain()
        [run] = failwell.runs(state="running", task="echo")
        assert (run.stalled.task, run.stalled.reason) == ("echo", "message_gone")
        assert run.parent == failwell.report(result).id
        assert failwell.resume(run.id).get()["state"] == "succeeded"
        assert worker.ran == ["add", "echo"]
        assert [step.state for step in failwell.report(run.id).steps] == ["succeeded"]
        assert not list(failwell.runs(state="running"))


def test_the_copy_that_a_resume_leaves_is_remembered_for_as_long_as_a_lost_step():
    shop = build()
    context = AppContext.of(shop.app)
    with Worker(shop.app) as worker:
        result = failwell.start(shop.echo.s(1))
        shop.app.control.purge()
        worker.drain()
        failwell.resume(result).get()
        run = finding.require(context, result)
        [step] = [one for one in run.attempts.values() if one.task == "echo"]
        [until] = [one.until for one in TombstoneMaker(context)(run) if one.name == step.step_key]
    assert until - run.head.updated == 14 * 86_400_000


def test_a_step_that_was_to_be_skipped_is_skipped_when_it_is_sent_again():
    shop = build()
    with Worker(shop.app) as worker:
        allowed = failwell.allow_failure(shop.crash.si() | shop.echo.s(), default=7)
        result = (allowed | shop.add.s(1)).delay()
        worker.step()
        shop.app.control.purge()
        worker.drain()
        assert (failwell.resume(result).get(), worker.ran) == (8, ["crash", "add"])


def test_a_step_with_unsaved_arguments_is_not_sent_without_them():
    shop = build()
    private = shop.task(lambda card: None, resumable=False)
    with Worker(shop.app) as worker:
        result = failwell.start(private.s("card-4242"))
        shop.app.control.purge()
        worker.drain()
        with pytest.raises(failwell.CannotResume, match="resumable=False"):
            failwell.resume(result)
        assert (failwell.cancel(result), failwell.report(result).state) == (True, "cancelled")


def test_a_worker_that_has_just_started_overrules_an_older_one_on_what_may_be_saved(monkeypatch):
    monkeypatch.setattr(declared, "EVERY", 0)
    shop = build()
    context = AppContext.of(shop.app)

    def declare(resumable, afresh):
        monkeypatch.setattr(shop.app.tasks["echo"], "resumable", resumable, raising=False)
        assert declared.declare(context, afresh)
        return declared.is_resumable(context, "echo")

    with Worker(shop.app):
        assert not declared.is_resumable(context, "echo")
        said = [declare(True, afresh=True), declare(False, afresh=True), declare(True, False)]
    assert said == [True, False, False]
