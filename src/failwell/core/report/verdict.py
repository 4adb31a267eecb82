"""The rules of a run's ending: what to make of a record in which no step is open."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

from failwell.core import records
from failwell.core.canvas import join_id
from failwell.core.causes import Error, cause_id
from failwell.core.records import Record
from failwell.core.redaction.redact import shorten
from failwell.core.report.assemble import Assembly
from failwell.core.report.run import Step
from failwell.core.states import RunState
from failwell.core.ticket import digest

#: The kinds of cause that are expected endings, and raise no alert.
EXPECTED = ("stopped", "cancelled")
#: Of the message that a cause shows.
EXAMPLE_LENGTH = 300
#: The field that stands for a failed chord's member until the journal hears which it was.
UNKNOWN_MEMBER = records.GUESSED + "member"
_REFUSED = Error("RollBackRefused", "The run did not roll back by itself. Its report says why.")


@dataclass(frozen=True)
class Ended:
    state: RunState


@dataclass(frozen=True)
class Unproven:
    """Some of the run may still be on its way."""


@dataclass(frozen=True)
class Uncounted:
    """Nobody has said how many members a group has, and more may be in a queue."""


@dataclass(frozen=True)
class Unjoined:
    """Every member of a chord has succeeded, and nothing is left to send its body."""

    body: Step


@dataclass(frozen=True)
class UnknownMember:
    """A chord has failed, and the journal has missed for which member; or has heard at last."""

    heard: bool = False


Verdict = Ended | Unproven | Uncounted | Unjoined | UnknownMember


def decide(record: Record, assembly: Assembly, patience: int, settled: bool = False) -> Verdict:
    """``patience`` is how many milliseconds a missing failure has to turn up. ``settled`` says
    that none of the run's messages is left in a queue, or at a worker.
    """
    steps, state = assembly.run.steps, assembly.verdict
    if record.cancelled and records.ERRBACKS_OWED in record.fields:
        return Unproven()  # Or its halter, which is still at work, could undo a resume.
    if any(one.is_publisher and one.state == "lost" for one in record.attempts.values()):
        return Ended(state)
    if UNKNOWN_MEMBER in record.fields and sum(step.halts for step in steps) > 1:
        return UnknownMember(heard=True)
    if pending := [step for step in steps if step.state == "pending"]:
        if record.finish_by == records.SWEEP or _misses_a_sender(record):
            return Ended(state) if settled else Unproven()
        body = assembly.first_unjoined(pending)
        return Unjoined(body) if body else Ended(state)
    if state in ("succeeded", "partial") and _misses_a_sender(record):
        # Only a chord that has failed saves its join.
        if any(name.startswith(records.JOIN) for name in record.blobs):
            return UnknownMember() if record.now - record.head.updated >= patience else Unproven()
        if not settled and _may_miss_members(record, assembly):
            return Unproven()
    if state == "partial" and not all(map(assembly.step_keys.get, record.carried)):
        # Only a note tells of that step, and its own record would let its items be redone.
        if record.now - record.head.updated < patience:
            return Unproven()
    if not (settled or record.cancelled) and _is_uncounted(record, assembly):
        return Uncounted()
    return Ended(state)


def _is_uncounted(record: Record, assembly: Assembly) -> bool:
    attempts = record.attempts.values()
    foreign = any(one.ids_reused and not one.sender for one in attempts)
    if record.finish_by != records.SWEEP or not (foreign or _misses_a_sender(record)):
        return False
    if assembly.verdict in ("succeeded", "partial"):
        return _may_miss_members(record, assembly)
    # A chain that has gone wrong may never have come to the step that names its group.
    plans = record.each(records.PLAN).values()
    return bool(_unjoined_groups(record)) or any(plan.get("member") for plan in plans)


def _misses_a_sender(record: Record) -> bool:
    """Such a sender may have sent more than the journal has seen."""
    return any(
        (one.sender and one.sender_key not in record.step_states) or (one.is_publisher and one.gap)
        for one in record.attempts.values()
    )


def _may_miss_members(record: Record, assembly: Assembly) -> bool:
    """A chain's last step shows that all went well, and so does a chord's body. A group's member
    says nothing of the others.
    """
    return any(join_id(group) not in assembly.graph.tasks for group in _unjoined_groups(record))


def _unjoined_groups(record: Record) -> set[str]:
    attempts = record.attempts.values()
    chords = {one.chord for one in attempts if one.chord}
    started = {one.join for one in attempts if not one.is_publisher}
    unstarted = {group for group in chords if digest(group) not in started}
    # Celery also gives a chord's body the id of its header.
    groups = {one.group for one in attempts if one.group} - chords
    return unstarted | groups


class Summary(TypedDict):
    """Small enough to list, and to send to an ``on_end`` handler."""

    id: str
    state: RunState
    cause: dict[str, str] | None
    counts: dict[str, int]


def summarise(run_id: str, state: RunState, steps: Sequence[Step], step: Step | None) -> Summary:
    """``step`` is the run's cause. Steps that are still pending will never run."""
    cause, counts = None, dict[str, int]()
    if step:
        error = step.error or (step.failed_items[0].error if step.failed_items else None)
        cause = {"id": step.id, "task": step.task, "state": step.state}
        cause |= {"type": error.type, "message": shorten(error.message, 300)} if error else {}
    for one in steps:
        name = "skipped" if one.state == "pending" else one.state
        counts[name] = counts.get(name, 0) + 1
    return Summary(id=run_id, state=state, cause=cause, counts=counts)


def causes(steps: Sequence[Step], not_undone: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Those of an ended run, by id. ``not_undone`` is its field of that name."""
    found = [cause for step in steps for cause in causes_of(step)]
    if task := not_undone.get("task"):
        found.append(_cause("failed", task, _REFUSED))
    return {cause["id"]: cause for cause in found}


def _cause(kind: str, task: str, error: Error) -> dict[str, str]:
    about = {"kind": kind, "task": task, "type": error.type, "place": error.place}
    return {"id": cause_id(kind, task, error), **about, "message": error.message[:EXAMPLE_LENGTH]}


def causes_of(step: Step) -> Iterator[dict[str, str]]:
    if step.outcome == "succeeded":
        return
    if step.error and (step.halts or step.allowed):
        kind = "allowed" if step.allowed else "stopped" if step.cut else step.state
        yield _cause(kind, step.task, step.error)
    if not step.halts:
        for error in {id(item.error): item.error for item in step.failed_items}.values():
            yield _cause("item", step.task, error)
