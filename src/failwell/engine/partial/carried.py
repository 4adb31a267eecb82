"""A note that the journal missed, as it travels with the work that its step passes on.

It is in each message that the step sends, and in the result backend before the step's result.
So whatever shows that the step has passed its work on also shows that it was no whole success.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from celery import states

from failwell.adapters.results import results_in
from failwell.context import AppContext
from failwell.core import marks, records
from failwell.core.attempts import AttemptRecord, Loops, changed
from failwell.core.canvas import Request
from failwell.core.payloads import decode_note, encode_note
from failwell.core.records import Record
from failwell.core.report.history import DAMAGE
from failwell.core.ticket import digest, run_id
from failwell.engine import addons, results
from failwell.store.interface import Change, Store

#: In bytes, since a broker may refuse a large message; and how many notes one message takes.
_LARGEST, MOST = 16_000, 4
CUT_SHORT = "The journal missed which of a loop's items are done, and some that failed."


@dataclass
class Notes:
    """What they add to a run."""

    attempts: list[AttemptRecord] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)

    @property
    def fields(self) -> dict[str, str]:
        return {
            records.CARRIED + digest(one.id, one.attempt_number): one.dump()
            for one in self.attempts
        }


def pack(ended: AttemptRecord, checkpoints: Mapping[str, bytes]) -> str:
    if len(note := encode_note(ended, checkpoints)) <= _LARGEST or not (loops := ended.loops):
        return note
    errors = [one | {"traceback": None} for one in loops["errors"]]
    note = encode_note(changed(ended, loops=loops | {"errors": errors}), checkpoints)
    if len(note) <= _LARGEST:
        return note
    key, at = loops["failed"][0]
    first = Loops(counts=loops["counts"], failed=[(key, 0)], errors=[errors[at]], checkpoint=False)
    return encode_note(changed(ended, loops=first, gap=CUT_SHORT), {})


def unpack(packed: Iterable[object]) -> Notes:
    notes = Notes()
    for one in packed:
        with suppress(*DAMAGE):
            ended, blobs = decode_note(str(one))
            notes.attempts.append(ended)
            notes.blobs |= {k: v for k, v in blobs.items() if k.startswith(records.CHECKPOINT)}
    return notes


def in_message(request: Request) -> list[str]:
    found = request.get(marks.NOTES)
    return found if isinstance(found, list) else []


def result_id(run: str, step_id: str = "") -> str:
    """Of a step's note; or of its run's first, whose step the journal may never hear of."""
    return run_id(marks.NOTES, run, step_id)


def store(context: AppContext, run: str, step_id: str, note: str) -> None:
    backend = context.app.backend
    if results_in(backend).readable:
        for name in (result_id(run), result_id(run, step_id)):
            backend.store_result(name, note, states.SUCCESS, request=results.bare_context(name))


def read(context: AppContext, names: Iterable[str]) -> Notes:
    return unpack(results.successes(context.app.backend, list(names)).values())


def gather(context: AppContext, journal: Store, run: Record, step_ids: Iterable[str]) -> bool:
    """Adds the result backend's notes to the journal. True if the record lacks any of them."""
    first = result_id(run.head.id)
    with _schema_of(context, run):
        if not results_in(context.app.backend).read(first).succeeded:
            return False
        notes = read(context, [first, *(result_id(run.head.id, one) for one in step_ids)])
    if news := notes.fields.keys() - run.fields.keys():
        journal.update(run.head.id, Change(fields={**notes.fields}, blobs={**notes.blobs}))
    return bool(news)


def _schema_of(context: AppContext, run: Record) -> AbstractContextManager[None]:
    tenant = {marks.SCHEMA: run.get(records.TENANT).get("schema"), "task": run.head.task}
    return addons.schema_of(context, tenant)
