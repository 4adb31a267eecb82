"""The journal on PostgreSQL or SQLite."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from failwell.journal import rules
from failwell.journal.sql_edit import BLOB, SEP, TOKEN, Edit, Statements, batches
from failwell.journal.sql_link import Link
from failwell.journal.sql_schema import entries, ids, metadata, notes, runs, tags
from failwell.journal.store import (
    CAUSE,
    SAVED,
    CauseEntry,
    Change,
    Claim,
    Close,
    Stranded,
    Updated,
    Usage,
    Verdict,
)
from failwell.model import records
from failwell.model.records import FENCE, Head, Record, Token, row_name

P = ParamSpec("P")
T = TypeVar("T")

_HEAD = (runs.c.run, runs.c.state, runs.c.created, runs.c.updated, runs.c.task, runs.c.summary)
_LAST_CHARACTER = "\U0010ffff"


def _transaction(
    *, write: bool
) -> Callable[
    [Callable[Concatenate["SqlStore", sa.Connection, P], T]],
    Callable[Concatenate["SqlStore", P], T],
]:
    def decorate(
        method: Callable[Concatenate["SqlStore", sa.Connection, P], T],
    ) -> Callable[Concatenate["SqlStore", P], T]:
        @wraps(method)
        def run(self: "SqlStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
            return self.link.run(lambda db: method(self, db, *args, **kwargs), write)

        return run

    return decorate


_writes, _reads = _transaction(write=True), _transaction(write=False)


def _head(row: Sequence[Any]) -> Head:
    run, state, created, updated, task, summary = row[:6]
    created, updated = (time if isinstance(time, int) else 0 for time in (created, updated))
    return Head(run, str(state or ""), created, updated, str(task or ""), str(summary or ""))


class SqlStore:
    def __init__(self, link: Link, space: str) -> None:
        self.link, self.space = link, space
        self.sql = Statements(link, space)

    def _of(self, table: Any, *where: Any, **equal: Any) -> Any:
        matches = [table.c[name] == value for name, value in equal.items()]
        return sa.and_(table.c.space == self.space, *matches, *where)

    @_writes
    def claim(self, db: sa.Connection, claim: Claim) -> Verdict:
        edit = Edit.create(db, self.sql, claim.run)
        edit.read([TOKEN + claim.token, FENCE + claim.sender, *claim.fields])
        old = edit.token(claim.token)
        granted, token = rules.claimed(old, claim, FENCE + claim.sender in edit.stored)
        if token:
            edit.set_token(claim.token, token, claim.lease)
            edit.put(row_name(claim.token, claim.turn), claim.row)
            edit.head["task"] = edit.head["task"] or claim.task
            edit.apply(claim)
            edit.save()
        return edit.verdict(granted, (token or old) if granted else None)

    @_writes
    def seize(
        self,
        db: sa.Connection,
        run: str,
        token: str,
        turn: int,
        holder: str,
        lease: int,
        take_from: str | None = None,
    ) -> Verdict:
        edit = Edit.create(db, self.sql, run)
        edit.read([TOKEN + token])
        if new := rules.seized(edit.token(token), turn, holder, take_from):
            edit.set_token(token, new, lease)
            if take_from is not None:
                edit.put(f"{FENCE}{token}:{turn}", "{}")
            edit.keep_running(lease)
            edit.save()
        return edit.verdict(new is not None, new)

    @_writes
    def close(self, db: sa.Connection, close: Close) -> bool:
        edit = Edit.create(db, self.sql, close.run)
        attempt = f"{close.token}:{close.turn}"
        tokens = [TOKEN + name for name in (close.token, *close.children)]
        edit.read([*tokens, FENCE + attempt, *close.fields])
        closing, token = rules.closed(
            edit.token(close.token), close, FENCE + attempt in edit.stored
        )
        if closing == "late":
            edit.put(records.LATE + attempt, "{}")
            edit.save(active=False)
            return False
        if closing != "repeat":
            self._close(edit, close, token)
        head = edit.head
        return bool(
            not head["open"] and head["state"] == "running" and head["care"] < records.SWEEP
        )

    def _close(self, edit: Edit, close: Close, token: Token | None) -> None:
        latest = token or edit.token(close.token) or Token()
        if latest.turn - close.turn < records.ATTEMPTS:
            edit.put(row_name(close.token, close.turn), close.row)
        if token:
            edit.set_token(close.token, token)
            if not close.keep_message:
                edit.put_blobs({records.MESSAGE + close.token: None})
        for child, row in close.children.items():
            if TOKEN + child not in edit.stored:
                edit.set_token(child, Token())
                edit.put(row_name(child, 0), row)
        edit.apply(close)
        head = edit.head
        if not head["open"]:
            if head["care"] == records.CLEAN and not head["cancelled"]:
                edit.set_state("succeeded")
                head["due"] = None
            else:
                if head["state"] != "running":
                    edit.set_state("running")
                # The sweep finishes the run if the caller cannot.
                head["due"] = edit.now + (
                    500 if head["care"] == records.SWEEP else close.lease // 3
                )
        edit.save()
        if token and close.count:
            # Last, because every worker wants this row's lock.
            edit.note(self.sql.count, "counter", close.count, number=1)

    @_reads
    def load(self, db: sa.Connection, run: str) -> Record | None:
        # One statement, so that the head and the entries are of one moment.
        more = (runs.c.version, runs.c.care, runs.c.cancelled, runs.c.tags, self.link.clock)
        blanks = [sa.null()] * (len(_HEAD) + len(more) - 2)
        head = sa.select(*_HEAD, *more).where(self._of(runs, run=run))
        body = sa.select(entries.c.name, entries.c.value, *blanks).where(self._of(entries, run=run))
        rows = db.execute(sa.union_all(head, body)).all()
        top = next((row for row in rows if row[-1] is not None), None)
        if top is None:
            return None
        version, care, cancelled, tagged, now = top[len(_HEAD) :]
        own_tags = [tag for tag in str(tagged or "").split(SEP) if tag]
        record = Record(_head(top), version, care, bool(cancelled), {}, {}, own_tags, set(), now)
        for row in rows:
            name, value = row[:2]
            if row is top:
                continue
            if name.startswith(BLOB):
                record.blobs.add(name[len(BLOB) :])
            elif name.startswith(TOKEN):
                try:
                    record.tokens[name[len(TOKEN) :]] = Token.unpack(str(value))
                except ValueError:
                    record.damaged = True
            else:
                record.fields[name] = str(value)
        return record

    @_reads
    def blobs(self, db: sa.Connection, run: str, names: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for batch in batches(BLOB + name for name in names):
            where = self._of(entries, entries.c.name.in_(batch), run=run)
            for name, blob in db.execute(sa.select(entries.c.name, entries.c.blob).where(where)):
                found[name[len(BLOB) :]] = bytes(blob or b"")
        return found

    @_writes
    def update(
        self, db: sa.Connection, run: str, change: Change, version: int | None = None
    ) -> Updated | None:
        edit = Edit.of(db, self.sql, run)
        if edit is None or version not in (None, edit.head["version"]):
            return None
        edit.read(TOKEN + name for name in change.tokens)
        for name, token in change.tokens.items():
            edit.set_token(name, token, change.lease)
        for name, value in change.fields.items():
            if value is None:
                edit.delete(name)
            else:
                edit.put(name, value)
        edit.put_blobs(change.blobs)
        for name in ("summary", "cancelled", "care"):
            if (value := getattr(change, name)) is not None:
                edit.head[name] = value
        opened = [] if change.causes is None else edit.set_causes(change.causes)
        if change.state is not None:
            edit.set_state(change.state)
        if change.due is not None:
            edit.head["due"] = None if change.due < 0 else edit.now + change.due
        edit.save(active=version is not None)
        return Updated(edit.head["version"], opened)

    @_reads
    def find(self, db: sa.Connection, id: str, prefix: bool = False, limit: int = 10) -> list[str]:
        match = ids.c.id.between(id, id + _LAST_CHARACTER) if prefix else ids.c.id == id
        some = sa.select(ids.c.run).where(self._of(ids, match)).limit(10_000).subquery()
        return list(db.scalars(sa.select(some.c.run).distinct().limit(limit)))

    @_writes
    def forbid(self, db: sa.Connection, ids: Sequence[str], forbidden: bool = True) -> None:
        now = db.scalar(sa.select(self.link.clock))
        for batch in batches(sorted(set(ids))):
            if forbidden:
                db.execute(self.sql.note, [self._note("forbidden", id, "", now) for id in batch])
            else:
                db.execute(self.sql.unforbid, {"names": batch})

    def _note(self, kind: str, name: str, value: str, number: Any) -> dict[str, Any]:
        return {"space": self.space, "kind": kind, "name": name, "value": value, "number": number}

    @_writes
    def beat(self, db: sa.Connection, boot: str, info: str, lease: int) -> None:
        self.link.check_format(db)
        db.execute(self.sql.note.values(self._note("worker", boot, info, self.link.clock + lease)))
        if not lease:
            held = self._of(entries, entries.c.deadline.is_not(None), boot=boot)
            db.execute(entries.update().where(held).values(deadline=0))

    def _live(self) -> Any:
        return self._of(notes, notes.c.number > self.link.clock, kind="worker")

    @_reads
    def workers(self, db: sa.Connection) -> dict[str, str]:
        rows = db.execute(sa.select(notes.c.name, notes.c.value).where(self._live()))
        return {boot: str(info) for boot, info in rows}

    @_reads
    def stranded(self, db: sa.Connection, limit: int) -> list[Stranded]:
        dead = entries.c.boot.not_in(sa.select(notes.c.name).where(self._live()))
        where = self._of(entries, entries.c.deadline <= self.now_in(db), dead)
        query = sa.select(entries.c.run, entries.c.name, entries.c.value).where(where)
        rows = db.execute(query.order_by(sa.func.random()).limit(limit))
        return [
            Stranded(run, name[len(TOKEN) :], str(value).split("|")[2])
            for run, name, value in rows
            if str(value).count("|") == len(Token._fields) - 1
        ]

    @_writes
    def due(self, db: sa.Connection, limit: int, hold: int) -> list[Head]:
        now = self.now_in(db)
        query = sa.select(*_HEAD).where(self._of(runs, runs.c.due <= now)).order_by(runs.c.due)
        heads = [
            _head(row) for row in db.execute(query.limit(limit).with_for_update(skip_locked=True))
        ]
        if heads:
            chosen = self._of(runs, runs.c.run.in_([head.id for head in heads]))
            db.execute(runs.update().where(chosen).values(due=now + hold))
        return heads

    @_reads
    def tagged(
        self,
        db: sa.Connection,
        tags: Sequence[str],
        since: int = 0,
        limit: int = 50,
        offset: int = 0,
    ) -> list[Head]:
        page = self._newest(tags, since).limit(limit).offset(offset)
        order = {run: position for position, run in enumerate(db.scalars(page))}
        found = [
            _head(row)
            for batch in batches(order)
            for row in db.execute(sa.select(*_HEAD).where(self._of(runs, runs.c.run.in_(batch))))
        ]
        return sorted(found, key=lambda head: order[head.id])

    def _newest(self, names: Sequence[str], since: int) -> Any:
        query = sa.select(tags.c.run).where(self._of(tags, tags.c.at >= since, tag=names[0]))
        for name in names[1:]:
            other = tags.alias()
            query = query.where(sa.exists().where(self._of(other, run=tags.c.run, tag=name)))
        return query.order_by(tags.c.at.desc(), tags.c.run.desc())

    @_reads
    def count(
        self, db: sa.Connection, tags: Sequence[str], edges: Sequence[int] = (0,)
    ) -> list[list[int]]:
        counts = {name: [0] * len(edges) for name in tags}
        for name, bucket, number in db.execute(self._histogram(tags, edges)):
            counts[name][bucket] = number
        return [counts[name] for name in tags]

    def _histogram(self, names: Sequence[str], edges: Sequence[int]) -> Any:
        newest_first = [(tags.c.at >= edge, index) for index, edge in enumerate(edges)][::-1]
        where = self._of(tags, tags.c.tag.in_(names), tags.c.at >= edges[0])
        rows = sa.select(tags.c.tag, sa.case(*newest_first).label("bucket")).where(where).subquery()
        return sa.select(*rows.c, sa.func.count()).group_by(*rows.c)

    def _is_cause(self) -> Any:
        return self._of(tags, tags.c.tag.between(CAUSE, CAUSE + _LAST_CHARACTER))

    @_reads
    def causes(self, db: sa.Connection) -> list[CauseEntry]:
        columns = (tags.c.tag, sa.func.count(), sa.func.min(tags.c.at), sa.func.max(tags.c.at))
        rows = db.execute(sa.select(*columns).where(self._is_cause()).group_by(tags.c.tag)).all()
        info = self._notes(db, "cause", notes.c.value)
        return [
            CauseEntry(cause := tag[len(CAUSE) :], str(info.get(cause, "")), number, first, last)
            for tag, number, first, last in rows
        ]

    def _notes(self, db: sa.Connection, kind: str, column: Any) -> dict[str, Any]:
        rows = db.execute(sa.select(notes.c.name, column).where(self._of(notes, kind=kind)))
        return {row[0]: row[1] for row in rows}

    @_reads
    def counters(self, db: sa.Connection) -> dict[str, int]:
        found = self._notes(db, "counter", notes.c.number)
        return {name: number for name, number in found.items() if isinstance(number, int)}

    @_writes
    def trim(
        self,
        db: sa.Connection,
        tag: str,
        keep: int | None,
        age: int | None,
        limit: int,
        blobs_only: bool = False,
    ) -> int:
        oldest = (
            sa.select(tags.c.run).where(self._of(tags, tag=tag)).order_by(tags.c.at, tags.c.run)
        )
        doomed: set[str] = set()
        if keep is not None:
            total = db.scalar(sa.select(sa.func.count()).where(self._of(tags, tag=tag))) or 0
            if total > keep:
                doomed.update(db.scalars(oldest.limit(min(total - keep, limit))))
        if age is not None:
            doomed.update(db.scalars(oldest.where(tags.c.at <= self.now_in(db) - age).limit(limit)))
        if not doomed:
            return 0
        # Skips a run that is being resumed just now.
        ended = self._of(runs, runs.c.run.in_(doomed), runs.c.state != "running")
        locked = db.scalars(sa.select(runs.c.run).where(ended).with_for_update(skip_locked=True))
        chosen = list(locked)
        if blobs_only:
            where = self._of(entries, entries.c.run.in_(chosen), entries.c.blob.is_not(None))
            db.execute(entries.delete().where(where))
            db.execute(tags.delete().where(self._of(tags, tags.c.run.in_(chosen), tag=SAVED)))
        else:
            self._drop(db, chosen)
        return len(chosen)

    def _drop(self, db: sa.Connection, chosen: list[str]) -> None:
        for table in (runs, entries, ids, tags):
            db.execute(table.delete().where(self._of(table, table.c.run.in_(chosen))))

    @_writes
    def drop(self, db: sa.Connection, run: str) -> None:
        self._drop(db, [run])

    @_writes
    def tidy(self, db: sa.Connection, age: int) -> None:
        now = self.now_in(db)
        in_use = sa.exists().where(self._of(tags, tag=CAUSE + notes.c.name))
        stale = sa.or_(
            sa.and_(notes.c.kind == "forbidden", notes.c.number <= now - age),
            sa.and_(notes.c.kind == "worker", notes.c.number <= now),
            sa.and_(notes.c.kind == "cause", notes.c.number <= now - 60_000, ~in_use),
        )
        db.execute(notes.delete().where(self._of(notes, stale)))

    @_reads
    def usage(self, db: sa.Connection) -> Usage:
        if self.link.postgres:
            sizes = " + ".join(f"pg_total_relation_size('{name}')" for name in metadata.tables)
            return Usage(db.exec_driver_sql(f"SELECT {sizes}").scalar_one())
        size = sa.func.coalesce(sa.func.length(entries.c.value), sa.func.length(entries.c.blob))
        return Usage(db.scalar(sa.select(sa.func.sum(size)).where(self._of(entries))) or 0)

    def now_in(self, db: sa.Connection) -> int:
        return int(db.execute(sa.select(self.link.clock)).scalar_one())

    @_reads
    def now(self, db: sa.Connection) -> int:
        return self.now_in(db)

    def disconnect(self) -> None:
        self.link.disconnect()
