"""The journal in SQL: the operations that span runs."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise

import sqlalchemy as sa

from failwell.core.records import STEP, Head, Record, StepState, dump
from failwell.core.search import texts
from failwell.store.interface import CAUSE, FIRST, CauseEntry, Orphan, Place, Usage
from failwell.store.presence import SILENCE
from failwell.store.sql.link import SqlConnections
from failwell.store.sql.schema import entries, ids, notes, runs, tags
from failwell.store.sql.session import Session, Statement, Values
from failwell.store.sql.statements import BLOB, HEAD
from failwell.store.sql.transaction import SEP, read_row, run_view

Condition = sa.ColumnElement[bool]
Query = sa.Select[Values]

_HEAD = [runs.c[name] for name in ("run", *HEAD)]
_LAST_CHARACTER = "\U0010ffff"
_NEVER = 2**62
#: A listing by several tags looks at this many runs one by one.
WALK = 3000


def head_of(row: Values) -> Head:
    run, state, created, updated, task, summary = row
    created, updated = (time if isinstance(time, int) else 0 for time in (created, updated))
    return Head(run, str(state or ""), created, updated, str(task or ""), str(summary or ""))


def record_of(row: Values) -> Record:
    run, now, found, *values = row
    head = read_row(values)
    record = Record(
        head_of((run, *(head[name] for name in HEAD))),
        head["version"],
        head["care"],
        head["cancelled"],
        step_states={},
        fields={},
        tags=[*run_view(head).tags],
        blobs=set(),
        now=now,
    )
    for name, value in json.loads(found or "{}").items():
        if name.startswith(BLOB):
            record.blobs.add(name[len(BLOB) :])
        elif name.startswith(STEP):
            try:
                record.step_states[name[len(STEP) :]] = StepState.unpack(str(value))
            except ValueError:
                record.note_damage()
        else:
            record.fields[name] = str(value)
    return record


def _starts(column: sa.ColumnElement[str], prefix: str) -> Condition:
    return sa.and_(column >= prefix, column <= prefix + _LAST_CHARACTER)


@contextmanager
def writing(db: Session) -> Iterator[None]:
    with db.transaction():
        db.check_format()
        yield


class SqlQueries:
    def __init__(self, link: SqlConnections, space: str) -> None:
        self.link, self.space = link, space
        self.sql, self.postgres = link.database.sql, link.database.postgres
        # The upkeep asks the same every second, and building a statement is the dear part.
        self._kept = lru_cache(maxsize=32)(lambda build, *args: link.database.compile(build(*args)))
        self.clock = sa.select(sa.literal_column(self.sql.clock, sa.BigInteger)).scalar_subquery()

    def _of(self, table: sa.Table, *where: Condition, **equal: object) -> Condition:
        matches = [table.c[name] == value for name, value in equal.items()]
        return sa.and_(table.c.space == self.space, *matches, *where)

    def _ask(self, statement: str, **parameters: object) -> list[Values]:
        return self.link.run(lambda db: db.ask(statement, {"space": self.space, **parameters}))

    def _query(self, statement: Statement) -> list[Values]:
        return self.link.run(lambda db: db.execute(statement))

    def _write(self, *statements: Statement, **parts: object) -> None:
        def work(db: Session) -> None:
            with writing(db):
                for name, value in parts.items():
                    db.ask(db.sql.alone(name), {"space": self.space, name: dump(value)})
                for statement in statements:
                    db.execute(statement)

        self.link.run(work)

    def find(self, id: str, prefix: bool = False, limit: int = 10) -> list[str]:
        if not prefix:
            return [run for (run,) in self._ask(self.sql.find, id=id, limit=limit)]
        some = (
            sa.select(ids.c.run)
            .where(self._of(ids, _starts(ids.c.id, id)))
            .limit(10_000)
            .subquery()
        )
        return [run for (run,) in self._query(sa.select(some.c.run).distinct().limit(limit))]

    def ids(self, run: str) -> list[str]:
        return [id for (id,) in self._query(sa.select(ids.c.id).where(self._of(ids, run=run)))]

    def forbid(self, ids: Sequence[str], forbidden: bool = True) -> None:
        names = sorted(set(ids))
        if forbidden:
            self._write(notes=[{"kind": "forbidden", "name": id, "later": 0} for id in names])
        else:
            self._write(allowed=names)

    def add_revokes(self, ids: Sequence[str], keep: int) -> None:
        names = sorted(set(ids))
        self._write(notes=[{"kind": "revoked", "name": id, "later": keep} for id in names])

    def revokes(self) -> dict[str, int]:
        found = self._notes("revoked", notes.c.number - self.clock).items()
        return {id: left for id, left in found if isinstance(left, int) and left > 0}

    def beat(self, worker_id: str, info: str, lease: int) -> None:
        let_go = [] if lease else [self._let_go(worker_id)]
        self._write(
            self._kept(self._end_silence, worker_id),
            *let_go,
            notes=[{"kind": "worker", "name": worker_id, "value": info, "later": lease}],
        )

    def _end_silence(self, worker_id: str) -> sa.Update:
        """Erasing it would take a second statement. A blank one goes when it is due."""
        memo = self._of(notes, notes.c.value != "{}", kind=SILENCE, name=worker_id)
        return notes.update().where(memo).values(value="{}")

    def _let_go(self, worker_id: str) -> sa.Update:
        held = self._of(entries, entries.c.deadline.is_not(None), boot=worker_id)
        return entries.update().where(held).values(deadline=0)

    def _live(self) -> Condition:
        return self._of(notes, notes.c.number > self.clock, kind="worker")

    def workers(self) -> dict[str, str]:
        rows = self._query(sa.select(notes.c.name, notes.c.value).where(self._live()))
        return {worker_id: str(info) for worker_id, info in rows}

    def lease_end(self, worker_id: str) -> int:
        beat = sa.select(notes.c.number).where(self._of(notes, kind="worker", name=worker_id))
        # A publisher has no heartbeat, and renews its step.
        held = self._of(entries, entries.c.deadline.is_not(None), boot=worker_id)
        ends = self._query(sa.union_all(beat, sa.select(entries.c.deadline).where(held)))
        return max((end for (end,) in ends if isinstance(end, int)), default=0)

    def _orphaned(self, limit: int) -> Query:
        dead = entries.c.boot.not_in(sa.select(notes.c.name).where(self._live()))
        where = self._of(entries, entries.c.deadline <= self.clock, dead)
        query = sa.select(entries.c.run, entries.c.name, entries.c.value).where(where)
        # At random, so that steps which cannot be rescued do not hide the rest.
        return query.order_by(sa.func.random()).limit(limit)

    def orphaned(self, limit: int) -> list[Orphan]:
        return self._owners(self._kept(self._orphaned, limit))

    def _held(self, worker_id: str) -> Query:
        where = self._of(entries, entries.c.deadline.is_not(None), boot=worker_id)
        return sa.select(entries.c.run, entries.c.name, entries.c.value).where(where)

    def held(self, worker_id: str) -> list[Orphan]:
        return self._owners(self._kept(self._held, worker_id))

    def _owners(self, query: Statement) -> list[Orphan]:
        rows = self._query(query)
        return [
            Orphan(run, name[len(STEP) :], str(value).split("|")[2])
            for run, name, value in rows
            if str(value).count("|") == len(StepState._fields) - 1
        ]

    def _due(self, limit: int, lock: bool) -> Query:
        query = sa.select(*_HEAD).where(self._of(runs, runs.c.due <= self.clock))
        query = query.order_by(runs.c.due).limit(limit)
        return query.with_for_update(skip_locked=True) if lock else query

    def due(self, limit: int, hold: int) -> list[Head]:
        def work(db: Session) -> list[Head]:
            if not db.execute(self._kept(self._due, 1, False)):
                return []
            with writing(db):
                heads = [head_of(row) for row in db.execute(self._kept(self._due, limit, True))]
                db.execute(self._touch([head.id for head in heads]).values(due=self.clock + hold))
            return heads

        return self.link.run(work)

    def _touch(self, chosen: list[str]) -> sa.Update:
        """An edit that read one of these runs before now will have to read it again."""
        where = self._of(runs, runs.c.run.in_(chosen))
        return runs.update().where(where).values(revision=runs.c.revision + 1)

    def tagged(
        self, tags: Sequence[str], since: int = 0, limit: int = 50, offset: int = 0
    ) -> list[Head]:
        page = self._walk(tags, since, limit, offset)
        if len(tags) > 1 and len(page) < limit:
            page = self._intersect(tags, since, limit, offset) or page
        return self.heads(page)

    def heads(self, runs: Sequence[str]) -> list[Head]:
        given = {"space": self.space, "names": dump(runs)}
        rows = self.link.run(lambda db: db.ask_afresh(self.sql.heads, given))
        heads = {head.id: head for head in map(head_of, rows) if head.state}
        return [heads[run] for run in runs if run in heads]

    def walk(self, tags: Sequence[str], since: int, after: Place | None, limit: int) -> list[Place]:
        return [Place(at, run) for run, at in self._query(self._next(tags, since, after, limit))]

    def _next(self, names: Sequence[str], since: int, after: Place | None, limit: int) -> Query:
        query = self._newest(names[0], since).limit(limit)
        if after:
            # MySQL seeks in an index only by the first.
            query = query.where(tags.c.at <= after.at)
            query = query.where(sa.tuple_(tags.c.at, tags.c.run) < tuple(after))
        for other, name in ((tags.alias(), name) for name in names[1:]):
            has = sa.select(other.c.at).where(other.c.space == self.space, other.c.tag == name)
            query = query.where(has.where(other.c.run == tags.c.run).scalar_subquery() >= 0)
        return query

    def cuttings(self, runs: Sequence[str]) -> list[str]:
        found: dict[str, str] = dict(self._ask(self.sql.cuttings, names=dump(sorted(runs))))
        return [found[run] for run in runs]

    def first_cuttings(self, runs: Sequence[str]) -> list[str]:
        found: dict[str, str] = dict(self._ask(self.sql.some_attempts, names=dump(runs)))
        fields = (json.loads(found[run] or "{}").items() for run in runs)
        return [texts.cut({name: str(value) for name, value in one}) for one in fields]

    def _newest(self, tag: str, since: int) -> Query:
        query = sa.select(tags.c.run, tags.c.at).where(self._of(tags, tags.c.at >= since, tag=tag))
        return query.order_by(tags.c.at.desc(), tags.c.run.desc())

    def _walk(self, names: Sequence[str], since: int, limit: int, offset: int) -> list[str]:
        """Looks up the other tags of the first one's newest runs, until the page is full."""
        query = self._newest(names[0], since)
        if len(names) > 1:
            recent = query.limit(WALK).subquery()
            query = sa.select(recent).order_by(recent.c.at.desc(), recent.c.run.desc())
            for name in names[1:]:
                query = query.where(sa.exists().where(self._of(tags, run=recent.c.run, tag=name)))
        return [run for run, _ in self._query(query.limit(limit).offset(offset))]

    def _intersect(self, names: Sequence[str], since: int, limit: int, offset: int) -> list[str]:
        """Where matches are rare, whole indexes are quicker to read. Empty if a walk sees all."""
        newest = self._newest(names[0], since)
        if not self._query(newest.offset(WALK).limit(1)):
            return []
        found = [run for run, _ in self._query(newest)]
        for name in names[1:]:
            members = set(self._members(tags.c.tag == name).get(name, ()))
            found = [run for run in found if run in members]
        return found[offset : offset + limit]

    def _members(self, which: Condition) -> dict[str, list[str]]:
        """The runs of these tags."""
        query = sa.select(tags.c.tag).where(self._of(tags, which, tags.c.at >= 0))
        # One text is quicker to fetch than its rows, but MySQL would cut it short.
        if self.postgres:
            query = query.add_columns(sa.func.string_agg(tags.c.run, SEP)).group_by(tags.c.tag)
        else:
            query = query.add_columns(tags.c.run)
        found = defaultdict[str, list[str]](list)
        for tag, text in self._query(query):
            found[tag] += text.split(SEP)
        return found

    def count(self, tags: Sequence[str], edges: Sequence[int] = (0,)) -> list[list[int]]:
        spans = [(tag, *span) for tag in tags for span in pairwise([*edges, _NEVER])]
        ranges = [
            {"n": n, "tag": tag, "low": int(low), "high": int(high)}
            for n, (tag, low, high) in enumerate(spans)
        ]
        counts = (number for _, number in sorted(self._ask(self.sql.count, ranges=dump(ranges))))
        return [[next(counts) for _ in edges] for _ in tags]

    def causes(self) -> list[CauseEntry]:
        columns = (tags.c.tag, sa.func.count(), sa.func.min(tags.c.at), sa.func.max(tags.c.at))
        where = self._of(tags, _starts(tags.c.tag, CAUSE), tags.c.at.between(0, _NEVER))
        rows = self._query(sa.select(*columns).where(where).group_by(tags.c.tag))
        joined = self._of(tags, tags.c.at >= 0, tag=FIRST + notes.c.name)
        earliest = sa.select(tags.c.at).where(joined).order_by(tags.c.at).limit(1).scalar_subquery()
        query = sa.select(notes.c.name, notes.c.value, earliest).where(
            self._of(notes, kind="cause")
        )
        known = {cause: (str(info), at) for cause, info, at in self._query(query)}
        found = []
        for tag, number, oldest, last in rows:
            info, first = known.get(cause := tag[len(CAUSE) :], ("", None))
            found.append(CauseEntry(cause, info, number, min(oldest, first or oldest), last))
        return found

    def overlaps(self, cause: str) -> dict[str, int]:
        """With no join: until an outage's runs are in its statistics, PostgreSQL loops over one."""
        runs = self._members(_starts(tags.c.tag, CAUSE))
        own = set(runs.pop(CAUSE + cause, ()))
        shared = {tag[len(CAUSE) :]: len(own.intersection(one)) for tag, one in runs.items()}
        return {other: number for other, number in shared.items() if number}

    def descriptions(self) -> dict[str, str]:
        return {cause: str(info) for cause, info in self._notes("cause", notes.c.value).items()}

    def redescribe(self, cause: str, old: str, new: str) -> None:
        same = self._of(notes, kind="cause", name=cause, value=old)
        self._write(notes.update().where(same).values(value=new))

    def _notes(self, kind: str, column: sa.ColumnElement[object]) -> dict[str, object]:
        return dict(self._query(sa.select(notes.c.name, column).where(self._of(notes, kind=kind))))

    def counters(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for name, number in self._notes("counter", notes.c.number).items():
            totals[name.partition(SEP)[0]] += number if isinstance(number, int) else 0
        return dict(totals)

    def namespaces(self) -> list[str]:
        # A running run is always due for a sweep at some time.
        spaces = sa.select(runs.c.space).where(runs.c.due.is_not(None)).distinct()
        return sorted(space for (space,) in self._query(spaces))

    def usage(self) -> Usage:
        return Usage(int(self._ask(self.sql.usage)[0][0]))

    def now(self) -> int:
        return int(self._ask(self.sql.now)[0][0])

    def disconnect(self) -> None:
        self.link.disconnect()
