"""On Redis, runs that have succeeded are pruned by one write for all."""

import pytest

from support.journals import Place, claim, close, ids


@pytest.fixture
def place(request):
    with Place(request, "redis") as place:
        for number in range(3):
            place.store.claim(claim(f"r{number}", ids=[f"id{number}"], tags=["task:t"]))
            place.store.close(close(f"r{number}"))
        yield place


def test_they_leave_nothing(place):
    assert place.store.trim("state:succeeded", 0, None, 10) == 3
    assert place.leftovers() == ["leases"]
    assert place.store.usage()[:2] == (0, 0)


def test_one_that_is_reopened_meanwhile_stays(place):
    def reopen(record):
        place.store.claim(claim("r1", "late"))
        return ()

    assert place.store.trim("state:succeeded", 0, None, 10, reopen) == 2
    assert ids(place.store.tagged(["all"])) == ["r1"]
