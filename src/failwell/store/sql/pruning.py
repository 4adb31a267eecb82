"""The journal in SQL: what drops runs, and what they leave behind."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from failwell.core.records import Record, dump
from failwell.store.interface import (
    CAUSE,
    DISMISSED,
    Losses,
    Remains,
    Swap,
    Tombstone,
    TombstonesOf,
)
from failwell.store.sql import memos
from failwell.store.sql.queries import Query, SqlQueries, record_of, writing
from failwell.store.sql.schema import entries, ids, notes, runs, tags
from failwell.store.sql.session import Session
from failwell.store.sql.statements import TOMBSTONE

#: Runs are read together until they add up to this many writes.
PAGE = 5000


def _pages(versions: dict[str, object]) -> Iterator[list[str]]:
    page, writes = [], 0
    for run, version in versions.items():
        page.append(run)
        writes += version if isinstance(version, int) else 0
        if writes > PAGE:
            yield page
            page, writes = [], 0
    if page:
        yield page


class SqlPruning(SqlQueries):
    def _oldest(self, tag: str, limit: int) -> Query:
        query = sa.select(tags.c.run).where(self._of(tags, tags.c.at >= 0, tag=tag))
        return query.order_by(tags.c.at, tags.c.run).limit(limit)

    def _too_old(self, tag: str, limit: int, age: int) -> Query:
        return self._oldest(tag, limit).where(tags.c.at <= self.clock - age)

    def _too_many(self, tag: str, limit: int, keep: int) -> Query:
        """One statement, because a count would be stale once another worker has pruned."""
        newest = self._newest(tag, 0).with_only_columns(tags.c.at, tags.c.run).correlate(None)
        edge = newest.offset(min(keep, 2**31 - 1)).limit(1).scalar_subquery()
        return self._oldest(tag, limit).where(sa.tuple_(tags.c.at, tags.c.run) <= edge)

    def trim(
        self,
        tag: str,
        keep: int | None,
        age: int | None,
        limit: int,
        tombstones_of: TombstonesOf | None = None,
    ) -> int:
        bounds = ((self._too_old, age), (self._too_many, keep))
        searches = [self._kept(build, tag, limit, n) for build, n in bounds if n is not None]

        def work(db: Session) -> int:
            found = max((db.execute(search) for search in searches), key=len, default=[])
            if not (doomed := [run for (run,) in found]):
                return 0
            lock = sa.select(runs.c.run, runs.c.version)
            lock = lock.where(self._of(runs, runs.c.run.in_(doomed))).order_by(runs.c.run)
            listed = self._of(tags, tags.c.run.in_(doomed), tag=tag)
            with writing(db):
                versions: dict[str, object] = dict(db.execute(lock.with_for_update()))
                # Another worker may have pruned them while this one waited for the lock. The
                # leftovers of a run that has no row go too.
                chosen = {run for (run,) in db.execute(sa.select(tags.c.run).where(listed))}
                tombstones: list[Remains] = []
                for record in self._records(db, versions):
                    if not record.may_go_as(tag):
                        chosen.discard(record.head.id)
                    elif tombstones_of and record.head.id in chosen:
                        tombstones += tombstones_of(record)
                self._bury(db, tombstones)
                self._drop(db, sorted(chosen))
                if tag == DISMISSED:
                    db.execute(tags.delete().where(listed))
            return len(chosen)

        return self.link.run(work)

    def _records(self, db: Session, versions: dict[str, object]) -> Iterator[Record]:
        for page in _pages(versions):
            given = {"space": self.space, "names": dump(page)}
            yield from map(record_of, db.ask_afresh(self.sql.load_many, given))

    def _drop(self, db: Session, chosen: list[str]) -> None:
        for table in (runs, entries, ids, tags):
            db.execute(table.delete().where(self._of(table, table.c.run.in_(chosen))))

    def drop(self, run: str, seen: Record | None = None) -> bool:
        lock = sa.select(runs.c.version, runs.c.cancelled).where(self._of(runs, run=run))

        def work(db: Session) -> bool:
            with writing(db):
                found = [tuple(row) for row in db.execute(lock.with_for_update())]
                if seen and not seen.damaged and found != [(seen.version, seen.cancelled)]:
                    return False
                self._drop(db, [run])
            return True

        return self.link.run(work)

    def _bury(self, db: Session, remains: Sequence[Remains]) -> None:
        memos.swap(db, self.space, [one for one in remains if type(one) is Swap])
        tombstones = [one for one in remains if type(one) is Tombstone]
        # One statement may not write a row twice; and in order, so that two cannot deadlock.
        rows = {
            run + TOMBSTONE + name: {
                "name": run + TOMBSTONE + name,
                "turn": str(attempt_number),
                "until": until,
            }
            for run, name, attempt_number, until in sorted(tombstones)
        }
        if rows:
            given = {"space": self.space, "tombstones": dump(list(rows.values()))}
            db.ask(db.sql.alone("tombstones"), given)

    def add_tombstones(self, remains: Sequence[Remains]) -> None:
        def work(db: Session) -> None:
            with writing(db):
                self._bury(db, remains)

        self.link.run(work)

    def tombstoned(self, run: str, names: Sequence[str]) -> set[str]:
        keys = {run + TOMBSTONE + name: name for name in names}
        where = self._of(notes, notes.c.name.in_(keys), kind="tombstone")
        return {keys[key] for (key,) in self._query(sa.select(notes.c.name).where(where))}

    def expire_tombstones(self, before: int, room: int) -> int:
        over = self._of(notes, notes.c.number < before, kind="tombstone")
        self._write(notes.delete().where(over))
        return 0

    def _delete_stale(self, age: int) -> sa.Delete:
        in_use = sa.exists().where(self._of(tags, tags.c.at >= 0, tag=CAUSE + notes.c.name))
        stale = sa.or_(
            sa.and_(notes.c.kind == "forbidden", notes.c.number <= self.clock - age),
            sa.and_(notes.c.kind.in_(("worker", "revoked")), notes.c.number <= self.clock),
            # A cause that has just been met again has a new number, so it stays.
            sa.and_(
                notes.c.kind == "cause", notes.c.number <= self.clock - min(age, 60_000), ~in_use
            ),
        )
        # So that no plan reads the tombstones.
        kinds = notes.c.kind.in_(("forbidden", "worker", "revoked", "cause"))
        return notes.delete().where(self._of(notes, kinds, stale))

    def tidy(self, age: int) -> None:
        self._write(self._kept(self._delete_stale, age))

    def pack(self, age: int, limit: int) -> int:
        return 0

    def set_budget(self, room: int, limit: int) -> None:
        """SQL has no byte limit."""

    def add_losses(self, runs: int) -> None:
        self._write(losses=runs)

    def _losses(self) -> Query:
        return sa.select(notes.c.value, notes.c.number).where(self._of(notes, kind="losses"))

    def losses(self) -> Losses:
        found = self._query(self._kept(self._losses))
        return Losses(*map(int, found[0])) if found else Losses()
