"""The rules of a step, with no store."""

import random
from dataclasses import replace

import pytest

from failwell.core.records import (
    CLEAN,
    CLOSED,
    ENDING,
    FINISH,
    HELD,
    QUEUED,
    RETURNABLE,
    SWEEP,
    WAITING,
    StepState,
)
from failwell.core.step import (
    CRASHED,
    OVERTAKEN,
    RELEASED,
    RETRIED,
    BeginEnding,
    Change,
    Claim,
    Close,
    Progress,
    RunView,
    Update,
    View,
    consulted,
    decide,
)

ME, OTHER = "me.1", "other.1"
RUNNING = RunView("running", 1)
CLAIM = Claim("run", "a", 0, ME, "{}", nonce="n", lease=900)
CLOSE = Close("run", "a", 0, ME, "{}", lease=900)
MINE, THEIRS = StepState(0, HELD, ME, "n"), StepState(0, HELD, OTHER, "n")


def view(step=None, run=RUNNING, entries=(), **more):
    return View(run, dict(entries) | ({"t:a": step.pack()} if step else {}), **more)


def new_state(decision):
    return decision.edit and decision.edit.step_states.get("a")


@pytest.mark.parametrize(
    ("seen", "options", "granted", "after"),
    [
        (view(), {}, True, MINE),
        (view(StepState()), {}, True, MINE),
        (view(StepState()), {"waiting": True}, True, MINE._replace(status=WAITING)),
        (view(StepState(0, WAITING, OTHER)), {}, True, MINE),
        (view(StepState(0, RETURNABLE, OTHER)), {}, True, MINE),
        (view(MINE), {}, True, None),
        (view(THEIRS), {}, False, None),
        (view(THEIRS), {"waiting": True}, True, None),
        (view(THEIRS), {"take_from": OTHER}, True, MINE),
        (view(THEIRS), {"redeliverable": True}, True, MINE._replace(deaths="other")),
        (view(THEIRS), {"redeliverable": True, "nonce": "copy"}, False, None),
        (view(StepState(0, CLOSED, ME)), {}, False, None),
        (view(StepState(1)), {}, False, None),
        (view(entries={"t:a": "damaged"}), {}, True, MINE),
        (view(entries={"x:s:0": OTHER}), {"sender": "s:0"}, False, None),
        (view(tombstones={"a": 0}), {}, False, None),
        (view(tombstones={"a": 0}), {"attempt_number": 1}, True, MINE._replace(attempt_number=1)),
        (view(tombstones={"x:s:0": 0}), {"sender": "s:0"}, False, None),
        (view(StepState(), tombstones={"a": 0, "x:s:0": 0}), {"sender": "s:0"}, True, MINE),
        (view(full=True), {"waiting": True}, True, None),
        (view(full=True, forbidden=True), {"waiting": True}, True, MINE._replace(status=WAITING)),
        (view(full=True), {}, True, MINE),
    ],
)
def test_claims(seen, options, granted, after):
    decision = decide(seen, replace(CLAIM, **options))
    assert (decision.granted, new_state(decision)) == (granted, after)


@pytest.mark.parametrize(
    ("seen", "take_from", "granted"),
    [
        (view(), None, True),
        (view(THEIRS), None, True),
        (view(THEIRS), OTHER, True),
        (view(THEIRS), "third.1", False),
        (view(StepState(0, ENDING, OTHER)), None, False),
        (view(StepState(0, RETURNABLE, OTHER)), None, True),
        (view(StepState(0, RETURNABLE, OTHER)), OTHER, False),
        (view(StepState(1)), None, False),
        (view(tombstones={"a": 0}), None, False),
    ],
)
def test_the_right_to_end(seen, take_from, granted):
    edit, won, *_ = decide(seen, BeginEnding("run", "a", 0, ME, 900, take_from))
    assert won == bool(edit) == granted
    if edit:
        assert edit.step_states["a"][:3] == (0, ENDING, ME)
        assert edit.fields == ({"x:a:0": ME} if take_from else {})


@pytest.mark.parametrize(
    ("seen", "status", "after", "field"),
    [
        (view(MINE), CLOSED, MINE._replace(status=CLOSED), "a:a:0"),
        (view(MINE), RETRIED, StepState(1), "a:a:0"),
        (view(MINE), RELEASED, MINE._replace(status=QUEUED), "a:a:0"),
        (view(MINE), CRASHED, MINE._replace(status=QUEUED, deaths="!"), "a:a:0"),
        (view(MINE), OVERTAKEN, None, "late:a:0"),
        (view(run=RunView()), OVERTAKEN, None, None),
        (view(THEIRS), CLOSED, MINE._replace(status=CLOSED), "a:a:0"),
        (view(THEIRS), RELEASED, None, None),
        (view(StepState(0, CLOSED, ME)), CLOSED, None, None),
        (view(StepState(0, ENDING, OTHER)), CLOSED, None, "late:a:0"),
        (view(StepState(1)), RETRIED, None, "a:a:0"),
        (view(StepState(20)), RETRIED, None, None),
        (view(StepState(1), entries={"x:a:0": OTHER}), CLOSED, None, "late:a:0"),
        (view(tombstones={"a": 0}), CLOSED, None, None),
    ],
)
def test_closes(seen, status, after, field):
    decision = decide(seen, replace(CLOSE, status=status))
    assert new_state(decision) == after
    assert [*(decision.edit.fields if decision.edit else ())] == ([field] if field else [])


@pytest.mark.parametrize(
    ("run", "options", "progress"),
    [
        (RUNNING, {}, Progress("succeeded", -1, CLEAN)),
        (RUNNING, {"unsure": True}, Progress(None, 300, FINISH)),
        (RUNNING, {"finish_by": FINISH}, Progress(None, 300, FINISH)),
        (RUNNING._replace(cancelled=True), {}, Progress(None, 300, CLEAN)),
        (RUNNING._replace(finish_by=SWEEP), {"unsure": True}, Progress(None, 500, SWEEP)),
        (RunView("failed", finish_by=FINISH), {}, Progress("running", 300, FINISH)),
        (RunView(), {}, Progress("running", 500, SWEEP)),
    ],
)
def test_what_the_last_close_does_to_its_run(run, options, progress):
    assert decide(view(MINE, run), replace(CLOSE, **options)).edit.if_none_open == progress


@pytest.mark.parametrize(("sender", "finish_by"), [("", CLEAN), ("a:0", CLEAN), ("s:0", SWEEP)])
def test_a_run_that_begins_without_its_first_step_is_untracked(sender, finish_by):
    edit = decide(View(), replace(CLAIM, sender=sender)).edit
    assert (edit.state, edit.ids, edit.finish_by_at_least) == ("running", ["run"], finish_by)


def test_an_update_needs_its_run_and_version():
    assert not decide(View(), Update("run", Change())).edit
    assert not decide(view(), Update("run", Change(), 1)).edit
    assert decide(view(), Update("run", Change(), 0)).edit.active
    assert not decide(view(), Update("run", Change())).edit.active


def any_event(draw):
    number, owner = draw.choice([0, 0, 1, 2]), draw.choice([ME, OTHER, "third.1"])
    status = draw.choice([CLOSED, RETURNABLE, RETRIED, RELEASED, CRASHED, OVERTAKEN])
    flags = {name: draw.random() < 0.3 for name in ("waiting", "redeliverable")}
    return draw.choice(
        [
            replace(CLAIM, attempt_number=number, owner=owner, **flags),
            replace(CLOSE, attempt_number=number, owner=owner, status=status),
            BeginEnding("run", "a", number, owner, 900, draw.choice([None, ME, OTHER])),
        ]
    )


def applied(seen, edit):
    if not edit:
        return seen
    steps = {f"t:{key}": state.pack() for key, state in edit.step_states.items()}
    run = RunView("running", seen.run.open_steps + edit.opened)
    return View(run, {**seen.entries, **edit.fields, **steps})


@pytest.mark.parametrize("seed", range(5))
def test_what_holds_after_any_events(seed):
    draw = random.Random(seed)
    for _ in range(200):
        seen = View()
        for event in (any_event(draw) for _ in range(8)):
            decision = decide(seen, event)
            after = applied(seen, decision.edit)
            old, new = seen.step("a") or StepState(), after.step("a")
            # A store reads, and compares, only what is consulted.
            asked = {name: one for name, one in seen.entries.items() if name in consulted(event)[0]}
            assert decide(View(seen.run, asked), event) == decision
            assert after.run.open_steps == bool(new and new.open)
            if new:
                assert new.attempt_number >= old.attempt_number
                if old.status == CLOSED and new.attempt_number == old.attempt_number:
                    assert new == old
            again = decide(after, event)
            assert applied(after, again.edit).step("a") == new
            assert not (again.edit and again.edit.opened)
            seen = after


@pytest.mark.parametrize(
    ("step", "fence", "late"),
    [
        (StepState(0, CLOSED, OTHER), OTHER, True),
        (StepState(0, CLOSED, OTHER), None, False),
        (StepState(0, CLOSED, OTHER), "giver.1", False),
        (StepState(0, CLOSED, OTHER, "n"), OTHER, False),
        (StepState(0, HELD, OTHER), OTHER, False),
    ],
)
def test_a_refused_hand_over_shows_that_an_attempt_ran_after_it_was_ended(step, fence, late):
    seen = view(step, entries={"x:a:0": fence} if fence else ())
    edit, granted, *_ = decide(seen, replace(CLAIM, take_from="giver.1"))
    assert (granted, edit and edit.fields) == (False, {"late:a:0": "{}"} if late else None)
