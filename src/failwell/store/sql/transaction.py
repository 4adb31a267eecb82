"""One event in SQL: one read, and one write that holds only if the run's row has not moved.

On PostgreSQL a healthy step guesses what the read will find, and sends both as one statement.
"""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from failwell.core.records import ERASED, MESSAGE, STEP, StepState, attempt_field, dump, worker_of
from failwell.core.step import (
    Claim,
    Close,
    Edit,
    Event,
    Progress,
    RunView,
    Start,
    Update,
    View,
    Write,
    consulted,
)
from failwell.store.commit import Committed
from failwell.store.interface import (
    ALL,
    CAUSE,
    DISMISSED,
    FIRST,
    SAVED,
    STATE,
    UNSUCCESSFUL,
    MemoMoved,
    backdated,
    tags_with,
)
from failwell.store.sql import memos
from failwell.store.sql.session import Session, check_format
from failwell.store.sql.statements import BLOB, COLUMNS, TOMBSTONE

SEP = "\x1f"
#: Each counter is spread over this many rows, so that workers seldom wait for each other's commit.
COUNTER_ROWS = 8
#: How often a run is read on a server before it is locked.
UNLOCKED_TRIES = 2
#: In milliseconds: for how long the server's time is worked out from that of the last write.
FRESH = 5000

_NUMBERS = ("created", "updated", "open", "version", "care")

#: A run's row by its ``COLUMNS``, as the driver gives them.
Row = dict[str, Any]


def read_row(values: Sequence[object]) -> Row:
    row: Row = dict(zip(COLUMNS, values, strict=False))
    for name in _NUMBERS:
        if not isinstance(row[name], int):
            row[name] = 0
    row["cancelled"] = row["cancelled"] == 1
    return row


def run_view(row: Row) -> RunView:
    tags = [tag for tag in str(row["tags"] or "").split(SEP) if tag]
    state = str(row["state"] or "")
    return RunView(state, row["open"], row["version"], row["care"], row["cancelled"], tags)


class Written(NamedTuple):
    """How an event left its run."""

    run: str
    row: Row
    steps: Mapping[str, StepState]
    #: On the server's clock, and on this process's monotonic one.
    at: int
    when: float


class SqlTransaction(ExitStack):
    def __init__(self, db: Session, space: str, event: Event, last: Written | None) -> None:
        super().__init__()
        self._db, self._event, self._last = db, event, last
        self._key = {"space": space, "run": event.run}
        self._reads, self._locked = 0, False
        self._row: Row = {}
        self._now = 0
        #: While the row is the one last written: an entry that is taken to be absent.
        self._assumed: str | None = None
        #: The view is a guess, and the row and the time are not known.
        self._unread = False
        self.written: Written | None = None

    def guess(self) -> View | None:
        event, last = self._event, self._last
        if isinstance(event, Update):
            return None
        if type(event) is Start:
            return None if any(memo.old for memo in event.memos) else self._unread_view(None)
        if isinstance(event, Claim):
            return self._unread_view(None if event.seems_first else StepState(event.attempt_number))
        step = last.steps.get(event.step_key) if last and last.run == event.run else None
        if not (last and step and step.attempt_number == event.attempt_number):
            return None
        return self._as_left(last, step) or self._unread_view(step)

    def _as_left(self, last: Written, step: StepState) -> View | None:
        """A step that is its run's only one mostly finds the run as it left it."""
        close, age = self._event, int((time.monotonic() - last.when) * 1000)
        if not isinstance(close, Close) or last.row["open"] != 1 or age > FRESH:
            return None
        if close.fields or close.ids or len(close.children) > 1:
            return None
        self._row, self._now = last.row, last.at + age
        self._assumed = STEP + next(iter(close.children), "")
        return View(run_view(last.row), {STEP + close.step_key: step.pack()})

    def _unread_view(self, step: StepState | None) -> View | None:
        """A run that has this step and others open, or else a new one."""
        event = self._event
        if isinstance(event, Update) or not self._db.sql.postgres:
            return None
        self._row, self._unread = read_row([None] * len(COLUMNS)), True
        if step is None:
            return View()
        tags = event.tags if isinstance(event, Write) else ()
        return View(RunView("running", 2, tags=tags), {STEP + event.step_key: step.pack()})

    def read(self) -> View:
        db = self._db
        self._reads += 1
        if not self._locked and (self._reads > UNLOCKED_TRIES or db.sql.one_writer):
            self.enter_context(db.transaction())
            self._locked = True
        if self._locked and not db.sql.one_writer:
            db.ask(db.sql.lock, self._key)
        [found] = db.ask(db.sql.read, self._asked())
        return self._view_of(found)

    def _asked(self) -> dict[str, str]:
        event = self._event
        names, tombstones = consulted(event)
        names += [TOMBSTONE + name for name in tombstones]
        ids = [event.run]
        if isinstance(event, Write):
            names += event.fields
            ids += event.ids
        if isinstance(event, Close):
            names += [STEP + child for child in event.children]
        return self._key | {"names": dump(names), "ids": dump(ids)}

    def _view_of(self, answer: Sequence[Any]) -> View:
        self._now, found_format, found, *values, forbidden = answer
        check_format(found_format)
        self._row, self._assumed, self._unread = read_row(values), None, False
        entries = {
            name: text for name, text in json.loads(found or "{}").items() if text is not None
        }
        last = {name: entries.get(TOMBSTONE + name, "") for name in consulted(self._event)[1]}
        pruned = {name: int(number) for name, number in last.items() if number.isdecimal()}
        return View(run_view(self._row), entries, pruned, bool(forbidden))

    def commit(self, view: View, edit: Edit) -> Committed | View:
        now, seen = self._now, self._row["revision"]
        # The writes that are needed beside the run's row, each with its parameter.
        parts: dict[str, object] = {}
        opened = self._note_causes(edit.causes, now - edit.quiet_for, parts) if edit.causes else []
        if opened and not self._locked:
            self._reads = UNLOCKED_TRIES
            return self.read()
        if edit.memos and not self._locked and seen is not None:
            self._reads = UNLOCKED_TRIES
            return self.read()
        if edit.memos and not self._unread:
            self._swap_memos(edit)
        children = [
            one for one in (edit.children or {}).items() if STEP + one[0] not in view.entries
        ]
        open_steps = view.run.open_steps + edit.opened + len(children)
        progress = (not open_steps and edit.if_none_open) or edit.progress
        row, state = self._edited_row(edit, progress) | {"open": open_steps}, progress.state
        data = self._add_entries(parts, view, edit, children, keep_blobs=state != "succeeded")
        row["tags"] = SEP.join(self._add_tags(parts, view.run, edit, state))
        if edit.ids:
            parts["ids"] = dump(sorted(set(edit.ids)))
            if view.forbidden:
                parts["allowed"] = parts["ids"]
        if edit.forget_ids:
            parts["forget_ids"] = dump(edit.forget_ids)
        if edit.count:
            parts["counter"] = f"{edit.count}{SEP}{os.getpid() % COUNTER_ROWS}"

        values = {**row, "now": now, "data": data}
        if self._unread and type(self._event) is not Start:
            return self._read_and_write(view, edit, parts, values)
        if not self._write(parts, values, edit):
            return self.read()
        if not (self._locked or self._unread):
            self.written = Written(self._event.run, row, edit.step_states, now, time.monotonic())
        return Committed(run_view(row), opened)

    def _read_and_write(
        self, view: View, edit: Edit, parts: dict[str, object], values: Row
    ) -> Committed | View:
        db, new = self._db, not view.run.state
        # Of a row that is there, the statement changes only what every step does.
        if not (new or (edit.active and edit.progress == Progress())):
            return self.read()
        guessed = {
            "expected": dump(view.entries),
            # A child may be claimed before its parent's close has queued it, to the same effect.
            "unopened": "{}" if isinstance(self._event, Claim) else None,
            "opened": values["open"] - view.run.open_steps,
        }
        self._reads += 1
        parameters = self._asked() | values | parts | guessed
        if not (answers := db.ask_often(db.sql.guessed(new, *parts), parameters)):
            return self.read()
        [(saved, *answer)] = answers
        found = self._view_of(answer)
        if not saved:
            return found
        run, steps = self._event.run, edit.step_states
        self.written = Written(run, self._row, steps, self._now, time.monotonic())
        return Committed(found.run)

    def _write(self, parts: dict[str, object], values: dict[str, object], edit: Edit) -> bool:
        db, seen = self._db, self._row["revision"]
        parameters = {**self._key, **values, **parts, "seen": seen, "assumed": self._assumed}
        if self._unread:
            swaps = [one._asdict() | {"last": one is edit.memos[-1]} for one in edit.memos]
            return bool(db.ask(db.sql.started(*parts), parameters | {"memos": dump(swaps)}))
        first = "assumed" if self._assumed else "create" if seen is None else "seen"
        if not db.sql.one_writer:
            return bool(db.ask_often(db.sql.joined(first, *parts), parameters))
        for part in (first, *parts):
            db.ask(db.sql.alone(part), parameters)
        return True

    def _swap_memos(self, edit: Edit) -> None:
        """In one transaction with the edit, whose run is locked or new, so that it cannot fail."""
        if not self._locked:
            self.enter_context(self._db.transaction())
            self._locked = True
        if not all(memos.swap(self._db, self._key["space"], edit.memos)):
            raise MemoMoved

    def _edited_row(self, edit: Edit, progress: Progress) -> Row:
        row, now = self._row.copy(), self._now
        row["task"] = row["task"] or edit.task
        row["care"] = max(row["care"], edit.finish_by_at_least)
        given = {
            "state": progress.state,
            "care": progress.finish_by,
            "summary": edit.summary,
            "cancelled": edit.cancelled,
        }
        row |= {name: value for name, value in given.items() if value is not None}
        if progress.due is not None:
            row["due"] = None if progress.due < 0 else now + progress.due
        if row["revision"] is None:
            # Not from 0, so that a run that was dropped and made again does not look unchanged.
            row.update(created=now, revision=now * 1000)
        if edit.active:
            row.update(version=row["version"] + 1, updated=now)
        row["revision"] = (row["revision"] if isinstance(row["revision"], int) else 0) + 1
        return row

    def _note_causes(
        self, causes: Mapping[str, str], since: int, parts: dict[str, object]
    ) -> list[str]:
        """Returns those that no run has joined ``since``."""
        db, names = self._db, sorted(causes)
        notes = dump([{"kind": "cause", "name": n, "value": causes[n], "later": 0} for n in names])
        if self._locked:
            # The notes' row locks line up the workers that meet a new cause together.
            db.ask(db.sql.alone("notes"), self._key | {"notes": notes})
        else:
            parts["notes"] = notes
        asked = self._key | {"names": dump([CAUSE + name for name in names]), "since": since}
        return [tag.removeprefix(CAUSE) for (tag,) in db.ask(db.sql.unused_tags, asked)]

    def _add_entries(
        self,
        parts: dict[str, object],
        view: View,
        edit: Edit,
        children: list[tuple[str, str]],
        keep_blobs: bool,
    ) -> bytes:
        """JSON cannot carry blobs, so each is a slice of the binary parameter that it returns."""
        new = (edit.new_fields or {}).items()
        values: dict[str, str | None] = {
            name: text for name, text in new if name not in view.entries
        }
        for child, record in children:
            values |= {STEP + child: StepState().pack(), attempt_field(child, 0): record}
        values |= edit.fields
        deletes = [name for name, text in values.items() if text is None]
        puts: dict[str, dict[str, object]] = {
            name: {"name": name, "value": text} for name, text in values.items() if text is not None
        }
        for step_key, step in edit.step_states.items():
            put = puts[STEP + step_key] = {"name": STEP + step_key, "value": step.pack()}
            if step.busy:
                put.update(lease=edit.lease, boot=worker_of(step.owner))
        blobs, start, messages = [], 1, edit.child_messages or {}
        added = {MESSAGE + child: messages[child] for child, _ in children if child in messages}
        for name, blob in (edit.blobs | added).items() if keep_blobs else ():
            if blob:
                puts[BLOB + name] = {"name": BLOB + name, "start": start, "size": len(blob)}
                blobs.append(blob)
                start += len(blob)
            else:
                deletes.append(BLOB + name)
        if not keep_blobs:
            parts["delete_blobs"] = True
        if puts:
            parts["puts"] = dump([*puts.values()])
        if len(deletes) == 1:
            [parts["delete"]] = deletes
        elif deletes:
            parts["deletes"] = dump(sorted(deletes))
        return b"".join(blobs)

    def _add_tags(
        self, parts: dict[str, object], run: RunView, edit: Edit, state: str | None
    ) -> list[str]:
        """Returns the tags that the run's row lists from now on."""
        if state == ERASED:
            listed = [*run.tags, STATE + run.state, ALL, UNSUCCESSFUL, SAVED, DISMISSED]
            parts["untagged"] = dump(sorted(set(listed) - {STATE + ERASED}))
            parts["tagged"] = dump([STATE + ERASED])
            return []
        tags = list(dict.fromkeys((*run.tags, *edit.tags)))
        if edit.causes is not None:
            ends, dismissed = state not in (None, "running"), bool(edit.fields.get(DISMISSED))
            tags = tags_with(tags, edit.causes, ends, dismissed)
        tagged, untagged = set(tags).difference(run.tags), set(run.tags).difference(tags)
        # Before "untagged" and "tagged", which take or move the times that these copy.
        if copied := backdated(run.tags, tagged):
            parts["asides" if edit.fields.get(DISMISSED) else "firsts"] = dump([*copied.values()])
            tagged -= copied.keys()
        if state:
            tagged |= {STATE + state, ALL}
            if run.state:
                untagged |= {STATE + run.state, UNSUCCESSFUL, SAVED, DISMISSED}
            if state != "running":
                tagged.update(tag for tag in tags if not tag.startswith(FIRST))
            if state not in ("running", "succeeded"):
                tagged |= {UNSUCCESSFUL, SAVED} if self._has_blobs(edit) else {UNSUCCESSFUL}
        if edit.fields.get(DISMISSED):
            tagged.add(DISMISSED)
        if untagged := untagged - tagged:
            parts["untagged"] = dump(sorted(untagged))
        if tagged:
            parts["tagged"] = dump(sorted(tagged))
        return tags

    def _has_blobs(self, edit: Edit) -> bool:
        stored = self._db.ask(self._db.sql.blob_names, self._key)
        kept = (name for (name,) in stored if name.removeprefix(BLOB) not in edit.blobs)
        return any(edit.blobs.values()) or any(kept)
