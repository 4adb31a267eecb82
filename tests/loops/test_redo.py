"""A redo of failed items runs no other item, and counts only if it succeeds."""

import pytest

import failwell
from apps.in_memory import build
from failwell.context import AppContext
from failwell.errors import JournalUnavailable
from failwell.loops.checkpoints import Checkpoints
from failwell.testing import Worker

pytestmark = pytest.mark.expects_log(
    r"item \S+ failed", r"items: \d+ succeeded", "raised", "is unreachable"
)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    shop = build()
    shop.bad, shop.visits, shop.before = {2}, [], lambda task: None

    @shop.task(bind=True)
    def sync(self, keys):
        shop.before(self)
        for position, item in enumerate(failwell.each(keys, checkpoint=True)):
            with item as key:
                shop.visits.append(key)
                if position in shop.bad:
                    raise ValueError("bad item")

    def ended(result):
        shop.worker.drain()
        return failwell.report(result)

    shop.sync, shop.ended = sync, ended
    with Worker(shop.app) as shop.worker:
        shop.store = AppContext.of(shop.app).store
        yield shop


def redo(shop, keys="abc"):
    result = shop.sync.delay(list(keys))
    assert shop.ended(result).state == "partial"
    shop.bad, shop.visits = (), []
    failwell.resume(result)
    return result


def test_a_redo_that_retries_and_then_fails_leaves_the_run_partial(shop):
    def retry_then_fail(task):
        raise ValueError("it broke") if task.request.retries else task.retry(countdown=0)

    result = redo(shop)
    shop.before = retry_then_fail
    run = shop.ended(result)
    assert (run.state, [item.key for item in run.steps[0].failed_items]) == ("partial", ["c"])


@pytest.mark.parametrize(
    ("waits", "state", "visits"), [(4, "succeeded", ["c"]), (0, "partial", [])]
)
def test_a_redo_runs_nothing_until_it_has_its_checkpoints(shop, monkeypatch, waits, state, visits):
    def away_once(*_):
        del shop.store.blobs
        monkeypatch.setattr("failwell.store.guard.PAUSE", 0)
        raise JournalUnavailable("cut off")

    result = redo(shop)
    monkeypatch.setattr("failwell.loops.checkpoints._REDO_WAITS", waits)
    shop.store.blobs = away_once
    assert (shop.ended(result).state, shop.visits) == (state, visits)


def test_a_checkpoint_that_lands_unanswered_counts_once(shop, monkeypatch):
    """Or it would also stand for a second item with its key, which has failed."""
    update = shop.store.update

    def unanswered(run, change, *rest):
        answer = update(run, change, *rest)
        if change.blobs and not lost:
            lost.append(change)
            raise JournalUnavailable("timed out")
        return answer

    lost = []
    monkeypatch.setattr("failwell.store.guard.PAUSE", 0)
    monkeypatch.setattr("failwell.loops.checkpoints.Checkpoints.add", add_and_flush)
    monkeypatch.setitem(vars(shop.store), "update", unanswered)
    assert (shop.ended(redo(shop, "aba")).state, shop.visits) == ("succeeded", ["a"])
    assert lost


def add_and_flush(checkpoints, loop, key, add=Checkpoints.add):
    add(checkpoints, loop, key)
    checkpoints.flush()
