"""A step fails in part while the journal is away, and its host is lost with its spool."""

import pytest

import failwell
from apps.in_memory import build
from failwell import points
from failwell.context import AppContext
from failwell.core.attempts import AttemptRecord
from failwell.engine.partial import carried
from failwell.maintenance.upkeep import Upkeep
from failwell.store.interface import Change
from failwell.testing import Worker

pytestmark = pytest.mark.expects_log(r"item \S+ failed", r"items: \d+ succeeded", "raised")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    shop = build()
    shop.bad, shop.visits = {1}, []

    def cut_off(point):
        """From now until the worker dies there, the journal hears nothing."""

        def die():
            points.disarm(point)
            outage.undo()
            shop.worker.lose_now()

        outage.setattr(shop.context.journal, "ask", lambda *_, **__: None)
        outage.setattr(shop.context.journal, "keep", lambda _: None)
        points.arm(point, die)

    @shop.task
    def sync(count, point):
        if shop.bad:
            cut_off(point)
        for item in (items := iter(failwell.each(range(count), checkpoint=True))):
            with item as number:
                shop.visits.append(number)
                if number in shop.bad:
                    raise ValueError("bad item")
            if number == count - 1:
                shop.held = items  # So that leaving it does not close the loop.
                break
        return count

    @shop.task
    def fail(point):
        cut_off(point)
        raise ValueError("it broke")

    shop.sync, shop.fail = sync, fail
    with Worker(shop.app) as shop.worker, monkeypatch.context() as outage:
        shop.context = AppContext.of(shop.app)
        yield shop


def ended(shop, result):
    shop.worker.drain()
    run = failwell.report(result).id
    for _ in range(3):
        shop.context.store.update(run, Change(due=0))
        Upkeep(shop.context).run(trusted=lambda: True)
    return failwell.report(result)


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr("failwell.maintenance.sweeper.SETTLING", 0)


def test_a_stored_result_comes_with_the_failed_items_and_their_checkpoints(shop):
    result = shop.sync.delay(3, "before closing")
    run = ended(shop, result)
    assert (run.state, [item.key for item in run.cause.failed_items]) == ("partial", ["1"])
    assert (result.state, result.get(), result.traceback) == ("SUCCESS", 3, None)
    shop.bad = set()
    failwell.resume(result)
    assert (ended(shop, result).state, shop.visits) == ("succeeded", [0, 1, 2, 1])


def test_a_stored_default_comes_with_its_failure(shop):
    result = failwell.allow_failure(shop.fail.s("before closing"), default=7).delay()
    run = ended(shop, result)
    assert (run.state, result.get()) == ("partial", 7)
    assert (run.cause.state, run.cause.error.message) == ("failed", "it broke")


def test_a_note_too_long_to_carry_still_makes_the_run_partial(shop):
    result = shop.sync.delay(5000, "before closing")
    run = ended(shop, result)
    assert (run.state, run.gaps, run.cause.items["succeeded"]) == ("partial", True, 4999)
    with pytest.raises(failwell.CannotResume, match="missed which others are done"):
        failwell.resume(result)


def test_forgetting_the_run_erases_its_notes(shop):
    result = shop.sync.delay(3, "before closing")
    ended(shop, result)
    assert "bad item" in str(shop.app.backend._values)
    failwell.forget(result)
    assert shop.app.backend._values == {}


def test_a_step_that_only_a_note_tells_of_is_not_taken_for_known_by_a_roll_back(shop):
    result = shop.crash.delay()
    run, store = ended(shop, result).id, shop.context.store
    note = AttemptRecord(id="unseen", task="fail", state="failed", allowed=True)
    store.update(run, Change(fields=carried.Notes([note]).fields))
    with pytest.raises(failwell.FailwellError, match=r"fail\[unseen\] ran .* journal was away"):
        failwell.roll_back(result)
