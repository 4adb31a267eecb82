"""How long a run holds the key that it was started with.

The hold is a memo, named by a digest of the key, so it outlives the run and keeps no user's text.
While the journal has the run, its record says whether it is running and when it ended. Pruning the
run writes that into the hold.
"""

import json
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from failwell.core import records
from failwell.core.records import Record, dump
from failwell.core.report import audit
from failwell.core.ticket import digest
from failwell.store.interface import Store, Swap

MEMO = "key"
#: In milliseconds: how often a hold is checked for a run that has gone without a word.
_CHECK_EVERY = 86_400_000
_BATCH = 200

#: A result object's id, its parent and its members by their places in the list, a task that has its
#: result backend if the app's is another, and whether it is ignored.
ResultPart = tuple[str, int | None, list[int] | None, str, bool]


@dataclass(frozen=True)
class Hold:
    run: str
    #: In milliseconds.
    unique_for: int
    #: What ``start`` returned, which is the first of these. Empty once the run is erased.
    result: list[ResultPart]
    #: New with each resume, so that a start which saw the run ended finds the hold changed.
    nonce: str = ""
    #: When it ends, once the run's record has gone.
    until: int = 0

    def dump(self) -> str:
        return dump([self.run, self.unique_for, self.result, self.nonce, self.until])

    @classmethod
    def load(cls, text: str) -> "Hold | None":
        try:
            run, unique_for, result, nonce, until = json.loads(text)
            return cls(str(run), int(unique_for), list(result), str(nonce), int(until))
        except (ValueError, TypeError):
            return None


class Holder(NamedTuple):
    """The last run to have taken a key."""

    #: The memo as it was read.
    stored: str = ""
    hold: Hold | None = None
    record: Record | None = None
    #: For how many more milliseconds it holds the key, at least.
    left: int = 0


def name_of(key: str) -> str:
    return digest(key, size=16)


def taking(key: str, old: str, new: str) -> Swap:
    return Swap(MEMO, name_of(key), old, new, _CHECK_EVERY)


def run_of(store: Store, key: str) -> str | None:
    hold = Hold.load(store.memo(MEMO, name_of(key)))
    return hold.run if hold else None


def holder(store: Store, name: str) -> Holder:
    while True:
        stored = store.memo(MEMO, name)
        if (hold := Hold.load(stored)) is None:
            return Holder(stored)
        if (record := store.load(hold.run)) and record.head.state != records.ERASED:
            if records.HOLD not in record.fields and store.memo(MEMO, name) != stored:
                continue  # It was withdrawn between the two reads, and will never run.
            running = record.head.state == "running"
            left = audit.ended_at(record) + hold.unique_for - record.now
            return Holder(stored, hold, record, _CHECK_EVERY if running else left)
        if hold.until:
            return Holder(stored, hold, None, hold.until - store.now())
        # Redis evicted the run, or an older worker pruned it. It may have ended only just now.
        store.swap_memos([_ending(name, stored, hold, now := store.now(), now)])


def _ending(name: str, stored: str, hold: Hold, ended: int, now: int) -> Swap:
    until = ended + hold.unique_for
    rest = replace(hold, until=until).dump() if until > now else ""
    return Swap(MEMO, name, stored, rest, until - now)


def left_by(record: Record, erased: bool = False) -> list[Swap]:
    """For a run that is about to go. It changes nothing if another run has the key by now."""
    stored = record.fields.get(records.HOLD, "")
    if not stored or (hold := Hold.load(stored)) is None:
        return []
    if erased:
        hold = replace(hold, result=[])
    ended = record.now if record.head.state == "running" else audit.ended_at(record)
    return [_ending(name_of(record.fields.get(records.KEY, "")), stored, hold, ended, record.now)]


def expire(store: Store, patience: float) -> None:
    """Drops the holds that are over. One stays while its run does, so that the key finds it."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline and (due := store.due_memos(MEMO, _BATCH, 60_000)):
        swaps, now = [], store.now()
        for name, text in due.items():
            over = (hold := Hold.load(text)) and 0 < hold.until <= now
            stored, _, record, left = Holder(text) if over else holder(store, name)
            kept = stored if record or left > 0 else ""
            swaps.append(Swap(MEMO, name, stored, kept, _CHECK_EVERY if record else left))
        store.swap_memos(swaps)
