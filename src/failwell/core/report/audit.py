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

from failwell.core.records import HISTORY, RESTORED, Record, dump
from failwell.core.redaction.redact import shorten
from failwell.core.report.history import DAMAGE
from failwell.core.report.run import HistoryEntry
from failwell.core.ticket import fresh

#: A run keeps its latest entries.
KEPT = 100
DETAIL_LENGTH = 1000

_acting = ContextVar("failwell_acting", default=("", ""))


@contextmanager
def acting_as(person: str, action_id: str = "") -> Iterator[None]:
    """For a front end that knows who is signed in, or that must not repeat an action."""
    reset = _acting.set((person, action_id))
    try:
        yield
    finally:
        _acting.reset(reset)


def system_user() -> str:
    try:
        user = getpass.getuser()
    except (ImportError, KeyError, OSError):  # A container's user may have no name.
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def entry(at: int, action: str, detail: str) -> str:
    """As it is stored. The detail must be redacted already."""
    person, action_id = _acting.get()
    by, detail = shorten(person or system_user(), 200), shorten(detail, DETAIL_LENGTH)
    of = {"of": action_id} if action_id else {}
    return dump({"action": action, "at": at, "by": by, "detail": detail, **of})


def action_ids(record: Record) -> list[object]:
    """That of each entry, oldest first."""
    return [record.get(name).get("of") for name in _names(record)]


def fields_for(record: Record, **actions: str) -> dict[str, str | None]:
    """For a ``Change``: adds each action with its detail."""
    return fields_with(record, [entry(record.now, *one) for one in actions.items()])


def fields_with(record: Record, new: list[str]) -> dict[str, str | None]:
    names = _names(record)
    last = names[-1].removeprefix(HISTORY).partition(":")[0] if names else ""
    numbered = enumerate(new, int(last) + 1 if last.isdecimal() else 0)
    oldest = dict.fromkeys(names[: max(0, len(names) + len(new) - KEPT)])
    return oldest | {f"{HISTORY}{number:09}:{fresh(3)}": one for number, one in numbered}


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


def ended_at(record: Record) -> int:
    """Dismissing and restoring a run update it, so they note when it had ended."""
    restored = record.get(RESTORED)
    note = restored if restored.get("version") == record.version else record.get("dismissed")
    return ended if isinstance(ended := note.get("ended"), int) else record.head.updated


def _names(record: Record) -> list[str]:
    return sorted(name for name in record.fields if name.startswith(HISTORY))
