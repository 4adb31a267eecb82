"""``Run.history``: what people did to a run.

Each entry is a field of its own, written with the change that it tells of. So there is never one
without the other, and two people who act at once both show.
"""

import getpass
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timezone

from failwell.core.records import Record, dump
from failwell.core.redaction.redact import shorten
from failwell.core.report.history import DAMAGE
from failwell.core.report.run import HistoryEntry
from failwell.core.ticket import fresh

HISTORY = "did:"
#: A run keeps its latest entries.
KEPT = 100
DETAIL_LENGTH = 1000

_person = ContextVar("failwell_person", default="")


@contextmanager
def acting_as(person: str) -> Iterator[None]:
    """For a front end that knows who is signed in."""
    reset = _person.set(person)
    try:
        yield
    finally:
        _person.reset(reset)


def _system_user() -> str:
    try:
        user = getpass.getuser()
    except (ImportError, KeyError, OSError):  # A container's user may have no name.
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def fields_for(record: Record, **actions: str) -> dict[str, str | None]:
    """For a ``Change``: adds each action with its detail, which must be redacted already."""
    names = _names(record)
    last = names[-1].removeprefix(HISTORY).partition(":")[0] if names else ""
    first, by = int(last) + 1 if last.isdecimal() else 0, _person.get() or _system_user()
    fields: dict[str, str | None] = dict.fromkeys(names[: max(0, len(names) + len(actions) - KEPT)])
    for number, (action, detail) in enumerate(actions.items(), first):
        entry = {"action": action, "at": record.now, "by": shorten(by, 200)}
        entry["detail"] = shorten(detail, DETAIL_LENGTH)
        fields[f"{HISTORY}{number:09}:{fresh(3)}"] = dump(entry)
    return fields


def entries(record: Record) -> list[HistoryEntry]:
    """Oldest first."""
    found = []
    for one in map(record.get, _names(record)):
        try:
            at = datetime.fromtimestamp(one["at"] / 1000, timezone.utc)
            found.append(HistoryEntry(str(one["action"]), at, str(one["by"]), str(one["detail"])))
        except DAMAGE:
            record.note_damage()
    return found


def _names(record: Record) -> list[str]:
    return sorted(name for name in record.fields if name.startswith(HISTORY))
