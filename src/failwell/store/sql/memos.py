"""Memos in SQL: a note holds the value, and a tag says when it is due, since tags have an index."""

from collections.abc import Sequence
from functools import cache

from failwell.core.step import Swap
from failwell.store.sql.session import Session
from failwell.store.sql.statements import Statements

_NOTE = "space = :space AND kind = :kind AND name = :name"
_TAGS = "space = :space AND tag = 'memo:' || :kind"
VALUE = f"SELECT value FROM failwell_notes WHERE {_NOTE}"


@cache
def _writes(sql: Statements, had: bool, has: bool) -> tuple[str, str]:
    """The write of the note, and that of the tag, which depends on ``{won}``."""
    note = {
        (False, True): """INSERT INTO failwell_notes (space, kind, name, value)
            VALUES (:space, :kind, :name, :new) ON CONFLICT DO NOTHING""",
        (True, True): f"UPDATE failwell_notes SET value = :new WHERE {_NOTE} AND value = :old",
    }.get((had, has), f"DELETE FROM failwell_notes WHERE {_NOTE} AND value = :old")
    if not has:
        return note, f"DELETE FROM failwell_tags WHERE {_TAGS} AND run = :name AND {{won}}"
    tag = f"""
        INSERT INTO failwell_tags (space, run, tag, at)
        SELECT :space, :name, 'memo:' || :kind, {sql.clock} + :due WHERE {{won}}
        ON CONFLICT (space, run, tag) DO UPDATE SET at = excluded.at"""
    return note, tag


def swap(db: Session, space: str, swaps: Sequence[Swap]) -> list[bool]:
    """Inside a transaction. In order, so that two cannot deadlock."""
    made = {one: _swap(db, space, one) for one in sorted(set(swaps))}
    return [made[one] for one in swaps]


def _swap(db: Session, space: str, one: Swap) -> bool:
    given = {"space": space, **one._asdict()}
    if db.sql.swap_memo:
        return bool(db.ask(db.sql.swap_memo, given))
    note, tag = _writes(db.sql, bool(one.old), bool(one.new))
    if db.sql.postgres:
        tag = tag.format(won="EXISTS (SELECT FROM won)")
        both = f"WITH won AS ({note} RETURNING 1), tagged AS ({tag}) SELECT 1 FROM won"
        return bool(db.ask(both, given))
    db.ask(note, given)
    if won := bool(db.ask("SELECT changes()", {})[0][0]):
        db.ask(tag.format(won="true"), given)
    return won


def due(db: Session, space: str, kind: str, limit: int, hold: int) -> dict[str, str]:
    sql, given = db.sql, {"space": space, "kind": kind, "limit": limit, "hold": hold}
    oldest = f"FROM failwell_tags WHERE {_TAGS} AND at <= (SELECT {sql.clock}) ORDER BY at"
    first = f"SELECT run {oldest} LIMIT :limit"
    if not db.ask(first, given | {"limit": 1}):
        return {}
    value = "SELECT value FROM failwell_notes WHERE space = :space AND kind = :kind AND name = run"
    later = f"UPDATE failwell_tags SET at = {sql.clock} + :hold WHERE {_TAGS} AND run IN"
    with db.transaction():
        db.check_format()
        if sql.postgres:
            taken = f"{later} ({first} FOR UPDATE SKIP LOCKED) RETURNING run, ({value})"
            rows = db.ask(taken, given)
        else:
            lock = "" if sql.one_writer else "FOR UPDATE SKIP LOCKED"
            rows = db.ask(f"SELECT run, ({value}) {oldest} LIMIT :limit {lock}", given)
            for name, _ in rows:
                db.ask(f"{later} (:name)", given | {"name": name})
    return {name: str(text or "") for name, text in rows}
