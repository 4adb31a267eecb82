"""What Redis is asked to do. ``conftest.py`` holds every test's scripts to their declared keys."""

import re
from pathlib import Path

import pytest

import failwell
from failwell.core import records, step
from failwell.core.records import StepState
from failwell.store.redis.calls import Arguments, Calls
from failwell.store.redis.link import RedisConnections
from support.journals import Place, claim, close, end

SOURCE = Path(failwell.__file__).parent
FIRST = {"ids": ["id"], "tags": ["task:t"], "fields": {"p:a": "{}"}}


@pytest.fixture
def place(request):
    with Place(request, "redis") as place:
        yield place


def test_the_lua_is_short_and_knows_no_status():
    scripts = [file.read_text() for file in SOURCE.rglob("*.lua")]
    for file in SOURCE.rglob("*.py"):
        texts = re.findall(r'"""\n?(.*?)"""', file.read_text(), re.DOTALL)
        scripts += [text for text in texts if "redis.call(" in text]
    lines = "".join(scripts).splitlines()
    assert 0 < len(lines) <= 300
    assert max(map(len, lines)) <= 100
    statuses = [*records.OPEN, records.CLOSED, records.RETURNABLE, step.RETRIED, step.RELEASED]
    assert not re.findall(rf"\b(?:{'|'.join(statuses)}|succeeded)\b", "\n".join(lines))


def test_an_undeclared_key_fails_these_tests(place):
    calls = Calls(place.location.pool(60), place.prefix)
    with pytest.raises(ValueError, match="undeclared key"):
        calls.script("batch", Arguments(place.prefix), {"commands": [["GET", 2]]})


@pytest.fixture
def trips(place, monkeypatch):
    """Makes a write, and says how many scripts that took."""
    ran, run = [], RedisConnections.run

    def counted(*args, **options):
        ran.append(1)
        return run(*args, **options)

    def trips(write):
        ran.clear()
        if isinstance(write, step.Claim):
            assert place.store.claim(write).granted
        elif isinstance(write, step.Update):
            assert place.store.update(*write)
        else:
            key = f"{place.prefix}result:{write.step_key}".encode()
            assert place.store.close_with_result(write, (key, b"done", 60)) is False
            assert place.redis().get(key) == b"done"
        return len(ran)

    monkeypatch.setattr(RedisConnections, "run", counted)
    return trips


def taken(step_key, **more):
    return claim(step_key=step_key, task="t", blobs={f"m:{step_key}": b"message"}, **more)


def done(step_key, children="", **more):
    return close(step_key=step_key, children=children, count="succeeded t", **more)


def test_each_write_of_a_chain_takes_one_round_trip(place, trips):
    writes = [taken("a", **FIRST), done("a", "b"), taken("b", sender="a:0")]
    # This child is claimed before its parent has closed.
    writes += [taken("c", sender="b:0"), done("b", "c"), done("c")]
    assert [*map(trips, writes)] == [1] * 6
    assert place.store.load("run").head.state == "succeeded"


def test_each_write_of_a_publisher_takes_one_round_trip(trips):
    assert [*map(trips, [claim(), close(children="bc", ids=["b", "c"])])] == [1, 1]


@pytest.mark.parametrize("packed", [True, False])
def test_each_write_of_a_resume_takes_one_round_trip(place, trips, packed):
    end(place.store, "run")
    assert place.store.pack(0, int(packed)) == packed
    states = {"a": StepState(1), "resume1": StepState(0, records.HELD, "job.0")}
    version = place.store.load("run").version
    decision = step.Update("run", step.Change("running", step_states=states), version)
    # A packed run is unpacked first.
    assert [*map(trips, [decision, close(step_key="resume1", owner="job.0")])] == [1 + packed, 1]
    assert place.store.load("run").open_attempts()[0][0] == StepState(1)


@pytest.mark.parametrize("unsure", [True, False], ids=["chord", "group"])
def test_members_do_not_conflict(place, trips, unsure):
    writes = [taken("a", **FIRST), done("a", "bcd")]
    writes += [taken(member, sender="a:0", owner=f"{member}.1") for member in "bcd"]
    writes += [done(member, owner=f"{member}.1", unsure=unsure) for member in "cb"]
    writes += [done("d", "e", owner="d.1"), taken("e", sender="d:0"), done("e")]
    assert [*map(trips, writes)] == [1] * 10
    assert place.store.load("run").head.state == "succeeded"


@pytest.mark.parametrize("children", ["", "b"])
def test_a_close_does_nothing_if_a_result_is_there(place, children):
    place.store.claim(taken("a", **FIRST))
    place.redis().set(place.prefix + "result", "first")
    before, result = place.contents(), (f"{place.prefix}result".encode(), b"second", 0)
    assert place.store.close_with_result(done("a", children), result) is None
    assert place.contents() == before
