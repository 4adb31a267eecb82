"""On a resume, the items that failed before do not count toward the limit again."""

import pytest

import failwell
from apps.in_memory import build
from failwell.testing import Worker


@pytest.fixture
def shop():
    shop = build()
    shop.bad = set()

    def sync(size, **options):
        for item in failwell.each(range(size), **options):
            with item as row:
                shop.seen.append(row)
                assert row not in shop.bad

    shop.sync = shop.task(sync)
    sync.__name__ = "retrying"
    shop.retrying = shop.task(sync, autoretry_for=(failwell.TooManyFailures,), max_retries=1)
    with Worker(shop.app) as shop.worker:
        yield shop


def rounds(shop, signature, count):
    """The run's state and the last row reached, at first and after each resume."""
    result, found = signature.delay(), []
    for number in range(count):
        if number:
            failwell.resume(result)
        shop.worker.drain()
        shop.run = failwell.report(result)
        found.append((shop.run.state, shop.seen[-1]))
    return found


@pytest.mark.parametrize("checkpoint", [True, False])
def test_adjacent_bad_rows_do_not_block_the_rest(shop, checkpoint):
    shop.bad = set(range(5, 50))
    found = rounds(shop, shop.sync.s(100, checkpoint=checkpoint), 3)
    assert found == [("failed", 24), ("failed", 44), ("partial", 99)]
    assert [int(item.key) for item in shop.run.cause.failed_items] == sorted(shop.bad)


def test_redoing_them_tries_them_all(shop):
    shop.bad = set(range(5, 30))
    found = rounds(shop, shop.sync.s(100, checkpoint=True), 3)
    assert (found[-1], shop.run.cause.notes) == (("partial", 29), [])


@pytest.mark.parametrize("limit", [2, 0.1])
def test_nor_do_they_count_toward_max_failures(shop, limit):
    shop.bad = {1, 3, 5, 7, 9}
    assert rounds(shop, shop.sync.s(20, max_failures=limit), 2) == [("failed", 5), ("partial", 19)]


def test_a_workflow_does_not_go_on_with_nothing_done(shop):
    shop.bad = set(range(10))
    assert rounds(shop, shop.sync.s(10), 2) == [("failed", 9)] * 2
    assert "10 items failed and none succeeded" in shop.run.cause.error.message


def test_a_retry_excuses_nothing(shop):
    shop.bad = set(range(100))
    assert rounds(shop, shop.retrying.s(100), 2) == [("failed", 19), ("failed", 39)]
