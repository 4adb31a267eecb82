"""The twin run's checker on made-up diaries: whatever differs from a healthy run fails it."""

import json
import sys
from pathlib import Path

import pytest

# The chaos package is not installed: it lives beside the tests.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from chaos.__main__ import main
from chaos.twin.checker import check
from chaos.twin.flows import generate


def healthy(times=1):
    """A chain whose first step waits out a pause at its gate, and whose second retries."""
    plan = {"attempts": {"a": 1, "b": 2}, "inputs": {"a": None, "b": 1}, "value": 2}
    start = {"event": "start", "worker": "one@failwell", "retries": 0, "gate": ""}
    sending = [
        start | {"step": "a", "input": None, "gate": "after", "at": 1},
        {"event": "done", "step": "a", "at": 4},
        start | {"step": "b", "input": 1},
        start | {"step": "b", "input": 1, "retries": 1},
        {"event": "told", "states": ["SUCCESS"], "value": 2},
    ]
    own = [
        {"event": "planned", "times": times, "shape": "chain(a, b)", "plain_sender": False} | plan,
        *sending * times,
        {"event": "report", "state": "succeeded", "steps": {"a": "succeeded", "b": "succeeded"}},
    ]
    fault = {"kind": "pause-results", "worker": "one@failwell", "since": 2, "until": 3}
    return [
        {"event": "schedule", "kinds": ["pause-results"], "at": 0},
        *({"flow": 0, "at": 5} | entry for entry in own),
        {"event": "fault", "targets": [0], "at": 3} | fault,
        {"event": "finished", "at": 6},
    ]


def last(diary, event):
    return [entry for entry in diary if entry["event"] == event][-1]


def rules(diary):
    return {violation.rule for violation in check(diary)}


@pytest.mark.parametrize("times", [1, 3])
def test_a_healthy_run_passes(times):
    assert check(healthy(times)) == []


@pytest.mark.parametrize("state", ["running", "unknown"])
def test_failwell_need_not_know_how_a_run_ended(state):
    diary = healthy()
    last(diary, "report").update(state=state, steps={"a": "succeeded", "b": "pending"})
    assert check(diary) == []


@pytest.mark.parametrize("times", [1, 3])
def test_a_step_may_not_run_again_even_in_a_fault(times):
    diary = healthy(times)
    assert rules([*diary, last(diary, "start") | {"at": 2.5, "redelivered": True}]) == {"runs"}


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize(("event", "rule"), [("start", "runs"), ("finished", "missed")])
def test_something_that_is_missing(times, event, rule):
    diary = healthy(times)
    diary.remove(last(diary, event))
    assert rules(diary) == {rule}


def test_a_client_that_was_told_nothing():
    assert rules([entry for entry in healthy() if entry["event"] != "told"]) == {"value"}


@pytest.mark.parametrize(
    ("event", "change", "rule"),
    [
        ("start", {"retries": 2}, "runs"),
        ("start", {"input": 7}, "input"),
        ("told", {"value": 7}, "value"),
        ("told", {"states": ["PENDING"]}, "value"),
        ("told", {"states": ["SUCCESS", "FAILURE"]}, "value"),
        ("report", {"state": "failed"}, "report"),
        ("report", {"state": "stopped"}, "report"),
        ("report", {"state": "partial"}, "report"),
        ("report", {"steps": {"a": "lost"}}, "report"),
        ("report", {"state": "running", "steps": {"a": "failed"}}, "report"),
        ("schedule", {"kinds": ["pause-results", "freeze"]}, "missed"),
        ("fault", {"targets": []}, "missed"),
        ("fault", {"since": 0.5}, "missed"),
        ("fault", {"since": 4.5}, "missed"),
        ("fault", {"worker": "two@failwell"}, "missed"),
    ],
)
def test_something_that_is_wrong(event, change, rule):
    diary = healthy()
    last(diary, event).update(change)
    assert rules(diary) == {rule}


@pytest.mark.parametrize(
    ("entry", "rule"),
    [
        ({"event": "errback", "flow": 0, "error": "ChordError()"}, "errback"),
        ({"event": "refused", "flow": 0, "error": "TypeError()"}, "value"),
        ({"event": "stuck", "flow": 0}, "value"),
        ({"event": "told", "flow": 0, "states": ["FAILURE"], "value": "Lost()"}, "value"),
        ({"event": "listed", "id": "run", "state": "failed"}, "report"),
    ],
)
def test_a_good_ending_does_not_make_up_for_what_came_before(entry, rule):
    assert rules([entry, *healthy()]) == {rule}


def test_a_recheck_exits_with_the_verdict_and_tells_the_story(tmp_path, capsys):
    def recheck(diary):
        (tmp_path / "options.json").write_text(json.dumps({"journal": "results"}))
        (tmp_path / "diary.jsonl").write_text("".join(json.dumps(one) + "\n" for one in diary))
        return main(["--recheck", str(tmp_path)])

    assert recheck(healthy()) == 0
    assert recheck([*healthy(), {"event": "errback", "flow": 0, "error": "Oh()", "at": 5}]) == 1
    printed = capsys.readouterr().out
    for part in ("Workflow 0: chain(a, b)", "its errback ran, for Oh()", "kind=pause-results"):
        assert part in printed


def test_a_seed_decides_the_workflows():
    assert generate(1, 50) == generate(1, 50) != generate(2, 50)
