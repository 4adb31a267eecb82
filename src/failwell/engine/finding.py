"""Finds a run by any of its ids, and reports on it."""

import time
from typing import Any

from failwell.context import AppContext
from failwell.core import records
from failwell.core.records import Record
from failwell.core.redaction.redact import one_line, shorten
from failwell.core.report.assemble import assemble
from failwell.core.report.run import Run
from failwell.core.report.stall import stalls_in
from failwell.engine import results
from failwell.engine.stalls import judging
from failwell.errors import UnknownRun
from failwell.retention import keys
from failwell.store.interface import Store, key

#: In seconds. A worker stores a result a moment before it tells the journal.
CATCH_UP = 2.0


def ids_of(reference: Any) -> list[str]:
    """The ids that a result object, a run, a step or typed text could stand for."""
    if isinstance(reference, bytes):
        reference = reference.decode(errors="replace")
    found = []
    node = reference if hasattr(reference, "id") else None
    while node is not None and hasattr(node, "id"):
        found += [node.id, *(member.id for member in getattr(node, "results", None) or ())]
        node = node.parent if hasattr(node, "backend") else None
    text = "" if found or reference is None else str(reference)
    tidy = text.strip().strip("\"'")
    ids = [key(str(one)) for one in (*found, text, tidy, tidy.lower()) if one]
    if not ids:
        raise UnknownRun(f"{reference!r} is not an id. Pass a task's id or a result object.")
    return list(dict.fromkeys(ids))


def find(store: Store, reference: Any, half_erased: bool = False) -> Record | None:
    record = _find(store, reference)
    if record and record.head.state == records.ERASED:
        return record if half_erased and record.get(records.ERASED) else None
    return record


def _find(store: Store, reference: Any) -> Record | None:
    for one in ids_of(reference)[:5]:
        # An id that was used again means its latest run.
        for run in store.find(one):
            if record := store.load(run):
                return record
    for one in _typed(reference):
        if holder := keys.run_of(store, one):
            return store.load(holder)
    return None


def _typed(reference: Any) -> list[str]:
    """As it is, and as it may have been pasted. A key's case counts."""
    if hasattr(reference, "id") or reference is None:
        return []
    text = reference.decode(errors="replace") if isinstance(reference, bytes) else reference
    text = text.strip() if isinstance(text, str) else str(text)
    return list(dict.fromkeys((text, text.strip("\"'"))))


def unknown(context: AppContext, reference: Any) -> UnknownRun:
    shown = shorten(one_line(ids_of(reference)[0]), 80)
    return UnknownRun(
        f"The journal of {context.namespace!r} has no run with the id {shown}, nor with that key. "
        "No worker may have seen it yet, or it has been pruned or erased; or check the id, and "
        "that this is the right app."
    )


def require(context: AppContext, reference: Any) -> Record:
    """The run, with any step recorded whose result the caller may already have seen."""
    store = context.store
    record = find(store, reference)
    if record is None:
        raise unknown(context, reference)
    deadline, pause = time.monotonic() + CATCH_UP, 0.002
    while _about_to_end(context, record) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.2)
        record = store.load(record.head.id) or record
    return record


def _about_to_end(context: AppContext, record: Record) -> bool:
    """Whether all that is left of a run is bookkeeping."""
    if (
        record.head.state != "running"
        or not 0 <= record.now - record.head.updated <= CATCH_UP * 1000
    ):
        return False
    for state, attempt in record.open_attempts():
        if attempt.is_machinery:
            continue
        if not (state.busy and attempt.id) or attempt.redo:
            return False
        try:
            stored = results.read(context, attempt.task, attempt.id)
        except Exception:
            return False  # The report comes from the journal, and needs no result.
        if not stored.ready:
            return False
    return True


def view(context: AppContext, record: Record) -> Run:
    waiting = any(
        step_state.status == records.WAITING for step_state in record.step_states.values()
    )
    return assemble(record, context.store.workers() if waiting else None).run


def report(context: AppContext, reference: Any) -> Run:
    record = require(context, reference)
    if judging.without_workers(context, record):
        record = context.store.load(record.head.id) or record
    attempts = record.attempts.values()
    unseen = not stalls_in(record) and all(
        (one.is_publisher and one.state != "lost") or one.state == "queued" for one in attempts
    )
    if unseen and record.step_states and records.STARTED not in record.fields:
        raise unknown(context, reference)
    return view(context, record)
