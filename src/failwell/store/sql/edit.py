"""One run being edited in SQL: one read, any edits in memory, and one write."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from failwell.core.records import BUSY, CLOSED, SWEEP, StepState, dump, worker_of
from failwell.store import interface
from failwell.store.interface import DISMISSED
from failwell.store.sql.session import Session, check_format
from failwell.store.sql.statements import BLOB, BURIED, COLUMNS, STEP

SEP = "\x1f"
#: Each counter is spread over this many rows, so that workers seldom wait for each other's commit.
COUNTER_ROWS = 8

_NUMBERS = ("created", "updated", "open", "version", "revision", "care")


class Contended(Exception):
    """Nothing was written: the edit must be made again."""


def read_head(values: Sequence[Any]) -> dict[str, Any]:
    head = dict(zip(COLUMNS, values, strict=False))
    for name in _NUMBERS:
        if not isinstance(head[name], int):
            head[name] = 0
    head["cancelled"] = head["cancelled"] == 1
    return head


def split(tags: object) -> list[str]:
    return [tag for tag in str(tags or "").split(SEP) if tag]


class View(NamedTuple):
    """What an edit goes by."""

    now: int
    #: The run's ``COLUMNS``.
    values: Sequence[Any]
    entries: dict[str, str | None]
    any_forbidden: bool = False
    #: Set if the view was remembered and not read: an entry that is taken to be absent.
    assumed: str = ""


def read(db: Session, space: str, run: str, names: list[str], ids: list[str]) -> View:
    """Reads a run and its entries ``names``. ``ids`` are those that it is to be given."""
    asked = {"space": space, "run": run, "names": dump(names), "ids": dump([run, *ids])}
    [(now, found, entries, *values)] = db.ask(db.sql.read, asked)
    check_format(found)
    return View(now, values, json.loads(entries or "{}"), bool(values[-1]))


class Edit:
    def __init__(
        self, db: Session, space: str, run: str, view: View, ids: list[str], locked: bool
    ) -> None:
        self.db, self.id, self.locked = db, run, locked
        self._key = {"space": space, "run": run}
        self._ids = ids
        self.now, values, self.stored, self._any_forbidden, self._assumed = view
        self._seen = values[COLUMNS.index("revision")]
        self.head = read_head(values)
        self.tags = split(self.head["tags"])
        self._puts: dict[str, dict[str, Any]] = {}
        self._blobs: dict[str, bytes] = {}
        self._deletes: set[str] = set()
        self._tagged: set[str] = set()
        self._untagged: set[str] = set()
        #: The parameters of the other writes that are needed.
        self._parts: dict[str, Any] = {}

    @property
    def exists(self) -> bool:
        return self._seen is not None

    def has(self, name: str) -> bool:
        return self.stored.get(name) is not None

    def step_key(self, name: str) -> StepState | None:
        try:
            return StepState.unpack(self.stored.get(STEP + name) or "")
        except ValueError:
            return None

    def token_or_tombstone(self, name: str) -> StepState | None:
        attempt_number = self.stored.get(BURIED + name) or ""
        if self.has(STEP + name) or not attempt_number.isdecimal():
            return self.step_key(name)
        return StepState(int(attempt_number), CLOSED)

    def put(self, name: str, value: str | None, **columns: Any) -> None:
        if value is None:
            self._deletes.add(name)
        else:
            self._puts[name] = {"name": name, "value": value, **columns}

    def put_blobs(self, blobs: Mapping[str, bytes | None]) -> None:
        for name, value in blobs.items():
            if value:
                self._blobs[BLOB + name] = value
                self._deletes.discard(BLOB + name)
            else:
                self._deletes.add(BLOB + name)

    def set_step(self, name: str, step_state: StepState, lease: int = 0) -> None:
        old = self.step_key(name)
        self.head["open"] += step_state.open - bool(old and old.open)
        held = {"deadline": self.now + lease, "boot": worker_of(step_state.owner)}
        self.put(STEP + name, step_state.pack(), **(held if step_state.status in BUSY else {}))

    def set_state(self, state: str) -> None:
        if old := self.head["state"]:
            self._tagged.discard(f"{interface.STATE}{old}")
            self._untagged |= {
                f"{interface.STATE}{old}",
                interface.UNSUCCESSFUL,
                interface.SAVED,
                DISMISSED,
            }
        self.head["state"] = state
        self._tagged |= {interface.STATE + state, interface.ALL}
        if state == "running":
            return
        self._tagged.update(self.tags)
        if state == "succeeded":
            self._blobs = {}
            self._deletes = {name for name in self._deletes if not name.startswith(BLOB)}
            self._parts["delete_blobs"] = True
            return
        self._tagged.add(interface.UNSUCCESSFUL)
        kept = {name for (name,) in self.db.ask(self.db.sql.blob_names, self._key)}
        if self._blobs or kept - self._deletes:
            self._tagged.add(interface.SAVED)

    def add_tags(self, new: Iterable[str]) -> None:
        for tag in new:
            if tag not in self.tags:
                self.tags.append(tag)
                self._tagged.add(tag)

    def dismiss(self) -> None:
        self._tagged.add(DISMISSED)

    def forget_ids(self, ids: list[str]) -> None:
        self._parts["forget_ids"] = dump(ids)

    def keep_running(self, lease: int, first: bool = False) -> None:
        """Creates the run, or reopens one that has an open token again; and adds its ids.

        ``first`` says that no step of the run came before this one.
        """
        state = self.head["state"]
        if not state and not first:
            self.head["care"] = SWEEP
        if not state or (state != "running" and self.head["open"]):
            self.set_state("running")
            self.head["due"] = self.now + lease
        if self._ids or not self.exists:
            self._parts["ids"] = dump(sorted({self.id, *self._ids}))
            if self._any_forbidden:
                self._parts["allowed"] = self._parts["ids"]
                self.head["cancelled"] = True

    def apply(self, write: interface.Write, first: bool = False) -> None:
        """The parts that a claim and a close share."""
        self.put_blobs(write.blobs)
        for name, value in write.fields.items():
            if not self.has(name):
                self.put(name, value)
        self.add_tags(write.tags)
        self.head["care"] = max(self.head["care"], write.finish_by)
        self.keep_running(write.lease, first)

    def count(self, name: str) -> None:
        self._parts["counter"] = f"{name}{SEP}{os.getpid() % COUNTER_ROWS}"

    def set_causes(self, causes: Mapping[str, str]) -> list[str]:
        """Returns those that had no run before."""
        new = [interface.CAUSE + cause for cause in sorted(causes)]
        gone = {tag for tag in self.tags if tag.startswith(interface.CAUSE) and tag not in new}
        self.tags = [tag for tag in self.tags if tag not in gone]
        self._untagged |= gone
        self.add_tags(new)
        if not causes:
            return []
        db, asked = self.db, self._key | {"names": dump(new)}
        notes = dump(
            [
                {"kind": "cause", "name": one, "value": causes[one], "later": 0}
                for one in sorted(causes)
            ]
        )
        if self.locked:
            # The notes' row locks line up the workers that meet a new cause together.
            db.ask(db.sql.alone("notes"), self._key | {"notes": notes})
            return [
                tag.removeprefix(interface.CAUSE) for (tag,) in db.ask(db.sql.unused_tags, asked)
            ]
        if db.ask(db.sql.unused_tags, asked):
            raise Contended
        self._parts["notes"] = notes
        return []

    def save(self, active: bool = True) -> None:
        head, db = self.head, self.db
        if not self.exists:
            # Not from 0, so that a run that was dropped and made again does not look unchanged.
            head.update(created=self.now, revision=self.now * 1000)
        if active:
            head.update(version=head["version"] + 1, updated=self.now)
        head.update(revision=head["revision"] + 1, tags=SEP.join(self.tags))
        first = "assumed" if self._assumed else "seen" if self.exists else "create"
        parts = {first: self._assumed} | self._changes() | self._parts
        data = b"".join(self._blobs.values())
        parameters = {**self._key, **head, **parts, "now": self.now, "data": data}
        parameters["seen"] = self._seen
        if db.sql.postgres:
            if not db.ask(db.sql.joined(*parts), parameters):
                raise Contended
        else:
            for part in parts:
                db.ask(db.sql.alone(part), parameters)

    def _changes(self) -> dict[str, str]:
        changes = {}
        puts, start = list(self._puts.values()), 1
        # JSON cannot carry blobs, so each is a slice of one binary parameter.
        for name, blob in self._blobs.items():
            puts.append({"name": name, "start": start, "size": len(blob)})
            start += len(blob)
        if puts:
            changes["puts"] = dump(puts)
        if len(self._deletes) == 1:
            [changes["delete"]] = self._deletes
        elif self._deletes:
            changes["deletes"] = dump(sorted(self._deletes))
        if untagged := self._untagged - self._tagged:
            changes["untagged"] = dump(sorted(untagged))
        if self._tagged:
            changes["tagged"] = dump(sorted(self._tagged))
        return changes

    def saved_view(self, name: str) -> View:
        """The run as this edit has left it, with one of the entries that it wrote."""
        values = [self.head[column] for column in COLUMNS]
        return View(self.now, values, {name: self._puts[name]["value"]})

    def verdict(self, granted: bool, step_state: StepState | None = None) -> interface.Verdict:
        return interface.Verdict(
            granted, self.head["cancelled"], step_state.deaths if step_state else ""
        )
