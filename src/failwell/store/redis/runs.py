"""A run's hash as Redis holds it, packed or not, and the record that it stands for."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha1

from failwell.core.records import GUESSED, STEP, Head, Record, StepState
from failwell.core.step import RunView
from failwell.store.interface import TASK
from failwell.store.redis.calls import SEP, Command, exact, number, readable
from failwell.store.redis.pack import Pack, summary_in

HEAD = ("state", "created", "updated", "task", "summary")
BOOKKEEPING = ("book", "tags", "size", "blob_size")
# Prefixes of the hash's other entries that are not fields. All but the first are a packed run's.
IDS, TASK_TAG, CUTTINGS, CHUNK = "i:", "u:", "w:", "z:"
PACKED = CHUNK + "0"
#: A listing reads this many chunks, for the summary.
HEAD_CHUNKS = 6
#: All that a failwell from before packing sees of a packed run's steps.
STAND_IN = GUESSED + "packed"

_BOOK = re.compile(r"(-?\d+) (\d+) (\d+) (\d) -?\d+ -?\d+", re.ASCII)
_NOT_FIELDS = {*HEAD, *BOOKKEEPING, STAND_IN}


def pairs(flat: list[str]) -> dict[str, str]:
    items = iter(flat)
    return dict(zip(items, items, strict=True))


def head_of(id: str, *values: str) -> Head:
    """``values`` are those of ``HEAD``, and the start of the run's pack."""
    state, created, updated, task, summary = map(readable, values[:5])
    summary = summary or (values[5] and summary_in(exact(values[5])))
    return Head(readable(id), state, number(created), number(updated), task, summary)


def run_view(book: str, state: str, tags: str) -> RunView:
    numbers = _BOOK.fullmatch(book)
    open_steps, version, finish_by, cancelled = map(int, numbers.groups() if numbers else "0000")
    listed = [*filter(None, tags.split(SEP))]
    return RunView(state, open_steps, version, finish_by, cancelled == 1, listed)


def ids_field(ids: Collection[str]) -> dict[str, str]:
    text = SEP.join(ids)
    return {IDS + sha1(exact(text), usedforsecurity=False).hexdigest()[:16]: text}


@dataclass
class StoredRun:
    id: str
    #: As ``Calls.query`` gives it.
    hash: dict[str, str]
    #: Those in the run's other hash.
    blob_names: set[str]
    now: int

    @property
    def packed(self) -> bool:
        return PACKED in self.hash

    @cached_property
    def pack(self) -> Pack:
        chunks = self.starting(CHUNK)
        ordered = sorted(chunks, key=lambda name: number(name[len(CHUNK) :]))
        return Pack.decode(b"".join(exact(chunks[name]) for name in ordered))

    @property
    def view(self) -> RunView:
        return run_view(*(self.hash.get(name, "") for name in ("book", "state", "tags")))

    @property
    def unchanged(self) -> list[tuple[str, Command]]:
        """The guard of a write that goes by this reading. Every other write moves one of these."""
        names = ("book", "size", "blob_size")
        return [(self.hash.get(name, ""), ("HGET", f"run:{self.id}", name)) for name in names]

    def starting(self, prefix: str) -> dict[str, str]:
        return {name: value for name, value in self.hash.items() if name.startswith(prefix)}

    @property
    def tags(self) -> list[str]:
        tags = self.hash.get("tags", "").split(SEP)
        if self.packed:
            tags = [*(TASK + task for task in self.starting(TASK_TAG).values()), *tags]
        return [readable(tag) for tag in dict.fromkeys(tags) if tag]

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys(SEP.join(self.starting(IDS).values()).split(SEP)))

    def without_ids(self, ids: Collection[str]) -> dict[str, str | None]:
        """The entries to change so that the hash no longer lists these."""
        gone, changed, rest = set(ids), dict[str, str | None](), set[str]()
        for name, text in self.starting(IDS).items():
            if not gone.isdisjoint(listed := text.split(SEP)):
                changed[name] = None
                rest.update(listed)
        return changed | ids_field(sorted(rest - gone)) if changed else {}

    def record(self) -> Record | None:
        stored = self.hash
        if "state" not in stored:
            return None
        pack = self.pack if self.packed else Pack()
        # An older worker may have written beside the pack since, and then that counts.
        head = {"summary": pack.summary} | {name: stored[name] for name in HEAD if stored.get(name)}
        _, _, version, finish_by, cancelled, _ = self.view
        record = Record(
            head_of(self.id, *(head.get(name, "") for name in HEAD), ""),
            version,
            finish_by,
            cancelled,
            step_states={},
            fields=pack.whole_fields(),
            tags=self.tags,
            blobs={*map(readable, self.blob_names), *pack.blobs},
            now=self.now,
            damaged=pack.damaged or not _BOOK.fullmatch(stored.get("book", "")),
        )
        for name, value in stored.items():
            if name.startswith(STEP):
                try:
                    record.step_states[readable(name[2:])] = StepState.unpack(readable(value))
                except ValueError:
                    record.note_damage()
            elif name not in _NOT_FIELDS and not name.startswith((IDS, TASK_TAG, CUTTINGS, CHUNK)):
                record.fields[readable(name)] = readable(value)
        return record
