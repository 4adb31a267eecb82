"""Who cancelled an id that no run had yet. A memo keeps that for the history of its run."""

from collections.abc import Sequence

from failwell.core.records import Record
from failwell.core.report import audit
from failwell.core.report.run import Run
from failwell.core.ticket import digest
from failwell.store.interface import Store, Swap, key

KIND = "cancel"
#: How many ids one cancel is kept under, and how many of a run's are tried, from each end.
_FEW = 5


def remember(store: Store, ids: Sequence[str], keep: int) -> None:
    entry = audit.entry(store.now(), "cancel", "before a worker had seen it")
    store.swap_memos([Swap(KIND, digest(one), "", entry, keep) for one in ids[:_FEW]])


def recall(store: Store, record: Record, run: Run) -> dict[str, str | None]:
    """The fields to add to a run that is ending."""
    if not record.cancelled or run.history:
        return {}
    steps = [step.id for step in (*run.steps[: -_FEW - 1 : -1], *run.steps[:_FEW])]
    groups = sorted({one.group or one.chord for one in record.attempts.values()} - {""})
    for one in dict.fromkeys([*steps, *groups[:_FEW], run.id]):
        if entry := store.memo(KIND, digest(key(one))):
            return audit.fields_with(record, [entry])
    return {}


def expire(store: Store) -> None:
    if due := store.due_memos(KIND, 100, 60_000):
        store.swap_memos([Swap(KIND, name, entry, "") for name, entry in due.items()])
