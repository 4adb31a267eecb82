"""A batch as the journal holds it: one memo with a mark for each run, and pages of their ids."""

import base64
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from failwell.core.records import dump
from failwell.core.report.history import DAMAGE
from failwell.operate.bulk import Verb
from failwell.settings import DAY
from failwell.store.interface import Store, Swap

MEMO = "batch"
#: Each batch's id, and whether it is still open. No id looks like this name.
_LIST = "*"
_LISTED = 50
_PAGE = 1000

# What has become of a run. DONE is the ending that was asked for.
LEFT: Final = "."
SKIPPED, REFUSED, UNCONFIRMED = "k", "x", "u"
RUNNING, STALLED, DONE, FAILED, OTHER, GONE = ACTED = tuple("rtdfog")

#: So many runs go first, and if they all fail again no more do.
TRIAL = 20
#: The ids of so many runs with each mark outlast the batch's end.
SAMPLE = 10
#: In milliseconds: how long runs are followed after the last has gone, and an ended batch is kept.
KEPT = int(DAY * 1000)


@dataclass
class Batch:
    """Times are milliseconds on the store's clock."""

    id: str
    verb: Verb
    by: str
    began: int
    marks: str
    cause: str = ""
    #: Its type and task, since the cause may be gone by the end.
    about: str = ""
    #: The state, beside ``failed``, in which a run has gone wrong as it did before.
    as_before: str = ""
    rate: float | None = None
    #: The names of the action's options that are on.
    flags: list[str] = field(default_factory=list)
    #: Corrected arguments, as ``Payloads`` encodes them, until the last run has gone.
    corrections: str = ""
    #: The dismissal that a restore takes back.
    undoes: str = ""
    #: Its ids are written, and no other batch is acting on its cause.
    ready: bool = False
    #: Why the runs that are left stay as they are.
    stopped: str = ""
    #: The first few runs that were skipped or refused: id, mark and reason.
    reasons: list[list[str]] = field(default_factory=list)
    owner: str = ""
    held_until: int = 0
    #: While its owner is acting: the position that it will not go beyond.
    in_hand: int = 0
    #: When it last acted on a run, and when it may next.
    acted: int = 0
    next_at: float = 0
    #: Since when it has waited for its trial, with a worker alive.
    on_hold: int = 0
    ended: int = 0

    def count(self, *marks: str) -> int:
        return sum(map(self.marks.count, marks))

    @property
    def total(self) -> int:
        return len(self.marks)

    @property
    def handled(self) -> int:
        return self.total - self.count(LEFT)

    @property
    def is_acting(self) -> bool:
        return LEFT in self.marks and not self.stopped

    @property
    def trial(self) -> str | None:
        """The marks of the first runs that went, if the rest depend on those."""
        if self.verb not in ("resume", "roll back") or "keep_going" in self.flags:
            return None
        return "".join(islice((one for one in self.marks if one in ACTED), TRIAL))

    def positions(self, *marks: str) -> list[int]:
        return [found.start() for found in re.finditer(f"[{''.join(marks)}]", self.marks)]

    def make_ready(self) -> None:
        self.ready = True

    def stop(self, why: str) -> None:
        """It keeps its first reason."""
        if self.is_acting:
            self.stopped = why

    def keep_going(self) -> None:
        self.flags = sorted({*self.flags, "keep_going"})

    def hold(self, owner: str, until: int) -> None:
        self.owner, self.held_until = owner, until

    def release(self, owner: str) -> None:
        if owner == self.owner:
            self.held_until = 0

    def take_in_hand(self, runs: int) -> None:
        self.in_hand = min(self.total, self.handled + runs)

    def note_acted(self, at: int) -> None:
        self.acted, self.next_at = at, at + 1000 / self.rate if self.rate else 0

    def note_on_hold(self, is_on_hold: bool, now: int) -> None:
        self.on_hold = (self.on_hold or now) if is_on_hold else 0

    def take_progress(self, own: "Batch", now: int) -> bool:
        """From its driver's copy, unless another has taken it over."""
        if self.owner != own.owner:
            return False
        # Other processes only ever stop a batch, change its flags, or strike a reason.
        theirs = {"stopped": self.stopped or own.stopped, "flags": self.flags, "ready": self.ready}
        reasons = self.reasons + own.reasons[len(self.reasons) :]
        vars(self).update(vars(own) | theirs, in_hand=0, reasons=reasons)
        if not self.is_acting:
            self.corrections = ""
            self.stopped *= LEFT in self.marks  # A stop may have come too late.
            if not self.count(RUNNING, STALLED) or now > self.acted + KEPT:
                self.ended = now
        return True

    def strike(self, run: str, ids: Collection[str]) -> None:
        erased = "It has since been erased."
        self.reasons = [[run, one[1], erased] if one[0] in ids else one for one in self.reasons]

    def mark(self, marks: dict[int, str]) -> None:
        letters = list(self.marks)
        for at, one in marks.items():
            letters[at] = one
        self.marks = "".join(letters)

    def dump(self) -> str:
        packed = base64.b64encode(zlib.compress(self.marks.encode(), 1)).decode()
        return dump(vars(self) | {"marks": packed})


def _load(text: str) -> Batch | None:
    try:
        stored = json.loads(text)
        stored["marks"] = zlib.decompress(base64.b64decode(stored["marks"])).decode()
        return Batch(**{name: stored[name] for name in stored.keys() & Batch.__annotations__})
    except (*DAMAGE, zlib.error):
        return None


def read(store: Store, id: str) -> Batch | None:
    return _load(store.memo(MEMO, id))


def change(store: Store, id: str, edit: Callable[[Batch], object]) -> Batch | None:
    """``edit`` is called again if another process came between. Its ``False`` writes nothing."""
    while batch := _load(old := store.memo(MEMO, id)):
        if edit(batch) is False:
            return None
        if (new := batch.dump()) == old or all(store.swap_memos([Swap(MEMO, id, old, new)])):
            return batch
    return None


def write_runs(store: Store, id: str, runs: Sequence[str]) -> None:
    for at in range(0, len(runs), _PAGE):
        store.swap_memos([Swap(MEMO, f"{id} {at // _PAGE}", "", dump(runs[at : at + _PAGE]))])


def runs_at(store: Store, id: str, positions: Iterable[int]) -> dict[int, str]:
    """A page that has gone gives none."""
    pages: dict[int, list[str]] = {}
    found = {}
    for at in positions:
        number, index = divmod(at, _PAGE)
        if number not in pages:
            pages[number] = json.loads(store.memo(MEMO, f"{id} {number}") or "[]")
        if pages[number]:
            found[at] = pages[number][index]
    return found


def strike(store: Store, run: str, ids: Collection[str]) -> None:
    """Leaves only a run's own id, which is random. A reason may quote its steps' ids and data."""
    known = {run, *ids}
    for batch in listed(store):
        if known.intersection(one[0] for one in batch.reasons):
            change(store, batch.id, lambda one: one.strike(run, known))
        # Only a cancel lists an id as it was typed, for a run that the journal did not have yet.
        for name in (f"{batch.id} {n}" for n in _pages(batch) if "unseen" in batch.flags):
            old = store.memo(MEMO, name)
            while (known - {run}).intersection(runs := json.loads(old or "[]")):
                new = dump([run if one in known else one for one in runs])
                store.swap_memos([Swap(MEMO, name, old, new)])
                old = store.memo(MEMO, name)


def listed(store: Store, only_open: bool = False) -> list[Batch]:
    """Newest first."""
    return _read_all(store, store.memo(MEMO, _LIST), only_open)


def _read_all(store: Store, text: str, only_open: bool) -> list[Batch]:
    ids = [id for id, is_open in json.loads(text or "{}").items() if is_open or not only_open]
    return [*filter(None, (read(store, id) for id in reversed(ids)))]


def rival(open_ones: Iterable[Batch], cause: str) -> Batch | None:
    """The batch that is acting on a cause. There is never more than one."""
    return next((one for one in open_ones if cause and one.cause == cause and one.is_acting), None)


def enlist(store: Store, batch: Batch) -> Batch | None:
    """Gives its rival instead, if it has one."""
    while True:
        old = store.memo(MEMO, _LIST)
        if other := rival(_read_all(store, old, only_open=True), batch.cause):
            return other
        if _relist(store, old, batch.id, True):
            return None


def close(store: Store, id: str) -> None:
    """Only the latest are kept, or a script that repeats an action would fill the journal."""
    while (entries := json.loads(old := store.memo(MEMO, _LIST) or "{}")).get(id):
        if _relist(store, old, id, False):
            for one in [one for one in entries if not entries[one]][: 1 - _LISTED]:
                drop(store, one)


def _relist(store: Store, old: str, id: str, is_open: bool | None) -> bool:
    entries = json.loads(old or "{}") | {id: is_open}
    new = {one: state for one, state in entries.items() if state is not None}
    return all(store.swap_memos([Swap(MEMO, _LIST, old, dump(new) if new else "")]))


def shrink(store: Store, batch: Batch) -> None:
    """At its end. A dismissal keeps every id, to be undone."""
    if batch.verb != "dismiss":
        needed = {at // _PAGE for mark in ACTED for at in batch.positions(mark)[:SAMPLE]}
        _delete(store, [f"{batch.id} {n}" for n in _pages(batch) if n not in needed])


def drop(store: Store, id: str) -> None:
    """In an order that can be repeated."""
    if batch := read(store, id):
        _delete(store, [f"{id} {number}" for number in _pages(batch)])
    _delete(store, [id])
    while id in json.loads(old := store.memo(MEMO, _LIST) or "{}"):
        _relist(store, old, id, None)


def _pages(batch: Batch) -> range:
    return range(-(-batch.total // _PAGE))


def _delete(store: Store, names: Iterable[str]) -> None:
    for name in names:
        if text := store.memo(MEMO, name):
            store.swap_memos([Swap(MEMO, name, text, "")])
