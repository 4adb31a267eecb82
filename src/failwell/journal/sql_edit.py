"""One run being edited in a SQL transaction, under the lock of its row."""

from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from failwell.journal import store
from failwell.journal.sql_link import Link
from failwell.journal.sql_schema import entries, ids, notes, runs, tags
from failwell.model.records import BUSY, Token, boot_of

TOKEN = "t:"
BLOB = "b:"
SEP = "\x1f"

_EDITABLE = ("state", "open", "version", "care", "cancelled", "updated", "due", "task", "summary")


class Statements:
    """Built once, since building one costs more than running it."""

    def __init__(self, link: Link, space: str) -> None:
        def of_run(table: sa.Table) -> Any:
            return sa.and_(table.c.space == space, table.c.run == sa.bindparam("the_run"))

        def upsert(table: sa.Table, **changes: Any) -> Any:
            insert = link.insert(table)
            changes = {
                name: insert.excluded[name] if new is None else new for name, new in changes.items()
            }
            return insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)

        names = sa.bindparam("names", expanding=True)
        # A worker that is paused inside a transaction must not keep the lock for ever.
        guard = sa.func.set_config("idle_in_transaction_session_timeout", "5000", sa.true())
        columns = [*runs.c, link.clock.label("now"), *([guard] if link.postgres else [])]
        self.space = space
        self.lock = sa.select(*columns).where(of_run(runs)).with_for_update()
        self.lock_or_create = (
            upsert(runs, version=runs.c.version).values(created=link.clock).returning(*columns)
        )
        self.save = runs.update().where(of_run(runs))
        self.read = sa.select(entries.c.name, entries.c.value).where(
            of_run(entries), entries.c.name.in_(names)
        )
        self.put = upsert(entries, value=None, blob=None, deadline=None, boot=None)
        self.delete = entries.delete().where(of_run(entries), entries.c.name.in_(names))
        is_blob = sa.and_(of_run(entries), entries.c.blob.is_not(None))
        self.delete_blobs = entries.delete().where(is_blob)
        self.any_blob = sa.select(entries.c.name).where(is_blob).limit(1)
        self.add_ids = link.insert(ids).on_conflict_do_nothing()
        self.unforbid = notes.delete().where(
            notes.c.space == space, notes.c.kind == "forbidden", notes.c.name.in_(names)
        )
        self.tag = upsert(tags, at=None)
        self.untag = tags.delete().where(of_run(tags), tags.c.tag.in_(names))
        self.note = upsert(notes, value=None, number=None)
        self.count = upsert(notes, number=notes.c.number + 1)
        self.any_tagged = (
            sa.select(tags.c.run)
            .where(tags.c.space == space, tags.c.tag == sa.bindparam("tag"))
            .limit(1)
        )


def batches(items: Iterable[Any], size: int = 5000) -> Iterable[list[Any]]:
    """Keeps a statement under the drivers' limits on parameters."""
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


class Edit:
    def __init__(self, connection: sa.Connection, sql: Statements, row: Mapping[Any, Any]) -> None:
        self.connection, self.sql = connection, sql
        self.id, self.now = row["run"], row["now"]
        self.head = {name: row[name] for name in _EDITABLE}
        self.tags: list[str] = [tag for tag in (row["tags"] or "").split(SEP) if tag]
        self.stored: dict[str, str | None] = {}
        self._puts: dict[str, dict[str, Any]] = {}
        self._deletes: list[str] = []
        self._tagged: set[str] = set()
        self._untagged: set[str] = set()

    @classmethod
    def of(cls, connection: sa.Connection, sql: Statements, run: str) -> "Edit | None":
        row = connection.execute(sql.lock, {"the_run": run}).mappings().first()
        return cls(connection, sql, row) if row else None

    @classmethod
    def create(cls, connection: sa.Connection, sql: Statements, run: str) -> "Edit":
        blank = {"space": sql.space, "run": run, "open": 0, "version": 0, "care": 0}
        return cls(connection, sql, connection.execute(sql.lock_or_create, blank).mappings().one())

    def _execute(self, statement: Any, **parameters: Any) -> Any:
        return self.connection.execute(statement, {"the_run": self.id, **parameters})

    def read(self, names: Iterable[str]) -> None:
        if self.head["state"]:
            for batch in batches(names):
                self.stored.update(self._execute(self.sql.read, names=batch).all())

    def token(self, name: str) -> Token | None:
        try:
            return Token.unpack(self.stored.get(TOKEN + name) or "")
        except ValueError:
            return None

    def put(self, name: str, value: str | None, **columns: Any) -> None:
        empty = {"blob": None, "deadline": None, "boot": None}
        key = {"space": self.sql.space, "run": self.id, "name": name}
        self._puts[name] = key | empty | {"value": value} | columns

    def put_blobs(self, blobs: Mapping[str, bytes | None]) -> None:
        for name, value in blobs.items():
            if value is None:
                self.delete(BLOB + name)
            else:
                self.put(BLOB + name, None, blob=value)

    def delete(self, name: str) -> None:
        self._deletes.append(name)

    def set_token(self, name: str, token: Token, lease: int = 0) -> None:
        old = self.token(name)
        self.head["open"] += token.open - bool(old and old.open)
        held = {"deadline": self.now + lease, "boot": boot_of(token.holder)}
        self.put(TOKEN + name, token.pack(), **(held if token.status in BUSY else {}))

    def set_state(self, state: str) -> None:
        if old := self.head["state"]:
            self._untagged |= {store.STATE + old, store.UNSUCCESSFUL, store.SAVED}
        self.head["state"] = state
        self._tagged = {tag for tag in self._tagged if not tag.startswith(store.STATE)}
        self._tagged |= {store.STATE + state, store.ALL}
        if state == "running":
            return
        self._tagged.update(self.tags)
        self._flush_entries()
        if state == "succeeded":
            self._execute(self.sql.delete_blobs)
            return
        self._tagged.add(store.UNSUCCESSFUL)
        if self._execute(self.sql.any_blob).first():
            self._tagged.add(store.SAVED)

    def add_tags(self, new: Iterable[str]) -> None:
        for tag in new:
            if tag not in self.tags:
                self.tags.append(tag)
                self._tagged.add(tag)

    def keep_running(self, lease: int, new_ids: Iterable[str] = ()) -> None:
        """Creates the run, or reopens one that has an open token again."""
        state = self.head["state"]
        if not state or (state != "running" and self.head["open"]):
            self.set_state("running")
            self.head["due"] = self.now + lease
        for batch in batches(sorted({*new_ids, *([] if state else [self.id])})):
            rows = [{"space": self.sql.space, "id": id, "run": self.id} for id in batch]
            self.connection.execute(self.sql.add_ids, rows)
            if self.connection.execute(self.sql.unforbid, {"names": batch}).rowcount:
                self.head["cancelled"] = True

    def apply(self, write: store.Write) -> None:
        """The parts that a claim and a close share."""
        self.put_blobs(write.blobs)
        for name, value in write.fields.items():
            if name not in self.stored:
                self.put(name, value)
        self.add_tags(write.tags)
        self.head["care"] = max(self.head["care"], write.care)
        self.keep_running(write.lease, write.ids)

    def set_causes(self, causes: Mapping[str, str]) -> list[str]:
        """Returns those that had no run before."""
        new = [store.CAUSE + cause for cause in causes]
        gone = {tag for tag in self.tags if tag.startswith(store.CAUSE) and tag not in new}
        self.tags = [tag for tag in self.tags if tag not in gone]
        self._untagged |= gone
        opened = []
        for cause in sorted(causes):
            # The note's row lock lines up the workers that meet a new cause together.
            self.note(self.sql.note, "cause", cause, value=causes[cause], number=self.now)
            if not self.connection.scalar(self.sql.any_tagged, {"tag": store.CAUSE + cause}):
                opened.append(cause)
        self.add_tags(new)
        return opened

    def note(self, statement: Any, kind: str, name: str, **columns: Any) -> None:
        key = {"space": self.sql.space, "kind": kind, "name": name}
        self.connection.execute(statement, key | columns)

    def _flush_entries(self) -> None:
        for batch in batches(self._deletes):
            self._execute(self.sql.delete, names=batch)
        if self._puts:
            self.connection.execute(self.sql.put, list(self._puts.values()))
        self._puts, self._deletes = {}, []

    def save(self, active: bool = True) -> None:
        self._flush_entries()
        if untagged := self._untagged - self._tagged:
            self._execute(self.sql.untag, names=sorted(untagged))
        if self._tagged:
            key = {"space": self.sql.space, "run": self.id, "at": self.now}
            self.connection.execute(self.sql.tag, [key | {"tag": tag} for tag in self._tagged])
        if active:
            self.head.update(version=self.head["version"] + 1, updated=self.now)
        self._execute(self.sql.save, **self.head, tags=SEP.join(self.tags))

    def verdict(self, granted: bool, token: Token | None = None) -> store.Verdict:
        return store.Verdict(granted, bool(self.head["cancelled"]), token.deaths if token else "")
