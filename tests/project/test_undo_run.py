"""The run that rolls workflows back while workers are killed, at its smallest; and its checker."""

import pytest

from chaos.undo import checker
from chaos.undo.driver import Trial
from chaos.undo.flows import Flow


@pytest.mark.usefixtures("redis_server")
@pytest.mark.timeout(400)
@pytest.mark.expects_log(
    "is lost",
    "no errback ran",
    "passed its deadline",
    "finished late",
    "cannot be rolled back",
    "stalled",
)
def test_every_ledger_ends_booked_or_undone(tmp_path):
    with Trial(tmp_path, "redis", seed=1, kill_every=4) as trial:
        trial.play(28)
    assert trial.problems == []
    assert trial.tally["in the end: rolled_back"] >= 10
    assert trial.tally["unbook"] >= 20
    assert trial.tally["questions answered"] > 0


FORWARD, BACK = "a b", "?b -b ?a -a"
LEDGERS = {
    "": (f"{FORWARD} {BACK}", "rolled_back"),
    "a: book 2 times": ("a a b", "succeeded"),
    "a: unbook 2 times": (f"{FORWARD} {BACK} -a", "rolled_back"),
    "b: undone with a receipt that it did not give": (f"a {BACK}", "failed"),
    "a: its undo began before that of b was done": (f"{FORWARD} ?b ?a -b -a", "rolled_back"),
    "it went forward after an undo": ("b ?b -b a", "failed"),
    "it has succeeded, and is not fully booked": ("a", "succeeded"),
    "it is rolled back, but for ['a']": (f"{FORWARD} ?b -b", "rolled_back"),
}


@pytest.mark.parametrize("problem", LEDGERS)
def test_the_checker_finds_each_problem(problem):
    words, state = LEDGERS[problem]
    events = {"": "book", "?": "to unbook", "-": "unbook"}
    entries = [
        {"event": events[word[:-1]], "name": word[-1], "id": word[-1], "receipt": word[-1]}
        for word in words.split()
    ]
    flow = Flow(0, "automatic", later={"a": {"b"}, "b": set()}, undoable={"a", "b"})
    assert [*checker.problems(flow, entries, state)] == [problem] * bool(problem)
