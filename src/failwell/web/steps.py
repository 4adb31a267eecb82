"""Arranges a run's steps for its page: what went wrong first, and each list a page at a time."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from failwell.core import records
from failwell.core.message import moment
from failwell.core.records import Record
from failwell.core.report.assemble import assemble, when
from failwell.core.report.history import DAMAGE
from failwell.core.report.run import Run, Step
from failwell.core.ticket import digest
from failwell.operate.paging import Page


class Section(NamedTuple):
    #: That of its cursor in the URL.
    name: str
    title: str
    page: Page[Step]
    total: int


def anchor(step_id: str) -> str:
    """It is the same at every update, wherever the step is listed."""
    return f"step-{digest(step_id, size=6)}"


def undo_ids(record: Record) -> set[str]:
    return {step.id for step in assemble(record).undos or ()} if record.is_undoing else set()


def sections(
    run: Run, undos: set[str], cursors: Mapping[str, str], pinned: Collection[str], size: int
) -> Iterator[Section]:
    """``pinned`` has the anchors of the steps that are listed whichever page they belong to."""
    wide = len(run.steps) > size

    def place(step: Step) -> str:
        if step.outcome != "succeeded" or (run.stalled and run.stalled.step == step.id):
            return "wrong"
        if step.id in undos:
            return "undos"
        return "busy" if wide and step.state == "running" else "steps"

    lists: dict[str, list[Step]] = {"wrong": [], "undos": [], "busy": [], "steps": []}
    for step in run.steps:
        lists[place(step)].append(step)
    # A stop or a cancel is mostly what came of another step's failure.
    lists["wrong"].sort(key=lambda step: (step is not run.cause, step.outcome != "failed"))
    titles = {
        "wrong": "Where it ended" if run.state in ("stopped", "cancelled") else "What went wrong",
        "undos": "Undo steps",
        "busy": "Running",
        "steps": "Steps" if len(lists["steps"]) == len(run.steps) else "Other steps",
    }
    for name, steps in lists.items():
        if steps:
            page = _page(steps, run, cursors.get(name, ""), pinned, size)
            yield Section(name, titles[name], page, len(steps))


def _page(
    steps: list[Step], run: Run, after: str, pinned: Collection[str], size: int
) -> Page[Step]:
    ids = [step.id for step in steps]
    start = ids.index(after) + 1 if after in ids else 0
    order = {step.id: at for at, step in enumerate(run.steps)} if after and not start else {}
    if after in order:  # That step has gone to another list since.
        start = next((at for at, id in enumerate(ids) if order[id] > order[after]), len(ids))
    end = start + size
    shown = [
        step
        for at, step in enumerate(steps)
        if start <= at < end or (pinned and anchor(step.id) in pinned)
    ]
    return Page(shown, ids[end - 1] if end < len(ids) else None)


def due_times(record: Record) -> dict[str, datetime | None]:
    """By id, of the steps that wait for their ETA or countdown."""
    waiting = (step for state, step in record.open_attempts() if not state.busy)
    return {step.id: when(1000 * due) for step in waiting if (due := moment(step.eta))}


def deadline(record: Record) -> datetime | None:
    started = record.get(records.STARTED)
    try:
        if started.get("within") and not record.is_undoing:
            return when((started.get("since") or record.head.created) + started["within"])
    except DAMAGE:
        pass
    return None
