"""The journal's SQL in the words that MySQL and MariaDB have in common.

They cut off JSON that outgrows a packet, so lists are written out and rows are gathered here.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from failwell.core.records import KEY
from failwell.core.search import texts
from failwell.store.sql.mysql.session import MysqlSession, Routine
from failwell.store.sql.schema import metadata
from failwell.store.sql.session import Values
from failwell.store.sql.statements import COLUMNS, COPIES, HEAD, TOMBSTONE, Statements

#: A statement's parameters, with its lists as JSON.
Given = Mapping[str, Any]

CLOCK = "(timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(6)) DIV 1000)"
_RUN = "space = :space AND run = :run"
_RUNS = "space = :space AND run IN :names"
_NOTES = "failwell_notes WHERE space = :space AND kind ="
_TAGGED = "failwell_tags WHERE space = :space AND tag = :tag"
_NO_COLUMNS = ", ".join(["NULL"] * len(COLUMNS))
_SEARCHED = f"""name BETWEEN '{min(texts.FIELDS)}' AND '{KEY}'
    AND (substr(name, 1, 2) IN {tuple(texts.FIELDS)} OR name = '{KEY}')"""
#: So many small queries go in one statement.
_UNION = 100


def _listing(statement: str, *lists: str) -> Routine:
    def listing(db: MysqlSession, given: Given) -> list[Values]:
        return db.ask(statement, {**given, **{name: json.loads(given[name]) for name in lists}})

    return Routine.of(listing)


def _each(db: MysqlSession, query: str, many: Sequence[Given]) -> list[Values]:
    """One look-up for each, since neither server has a lateral join that the other has."""
    rows = []
    for start in range(0, len(many), _UNION):
        queries = (db.render(query, one) for one in many[start : start + _UNION])
        rows += db.rows("(" + ") UNION ALL (".join(queries) + ")")
    return rows


def _objects(rows: Iterable[Values]) -> Mapping[str, dict[str, object]]:
    found: dict[str, dict[str, object]] = defaultdict(dict)
    for run, name, value, *_ in rows:
        found[run][name] = value
    return found


# Reads. Each that gives a run is one statement, so that it sees one moment.

_READ = f"""
    SELECT 'run', NULL, NULL, {CLOCK},
        (SELECT number FROM failwell_notes WHERE space = '' AND kind = 'format' AND name = ''),
        {", ".join(COLUMNS)}, (SELECT max(1) FROM {_NOTES} 'forbidden' AND name IN :ids)
    FROM (SELECT 1) AS anchor LEFT JOIN failwell_runs ON {_RUN}
    UNION ALL SELECT 'entry', name, value, NULL, NULL, {_NO_COLUMNS}, NULL
    FROM failwell_entries WHERE {_RUN} AND name IN :names
    UNION ALL SELECT 'entry', substr(name, length(:run) + 1), value, NULL, NULL, {_NO_COLUMNS}, NULL
    FROM {_NOTES} 'tombstone' AND name IN :tombstones"""
_LOAD = f"""
    SELECT run, NULL, NULL, {CLOCK}, {", ".join(COLUMNS)} FROM failwell_runs WHERE {_RUNS}
    UNION ALL SELECT run, name, value, NULL, {_NO_COLUMNS} FROM failwell_entries WHERE {_RUNS}"""


def _read(db: MysqlSession, given: Given) -> list[Values]:
    names = json.loads(given["names"])
    tombstones = [given["run"] + name for name in names if name.startswith(TOMBSTONE)]
    lists = {"names": names, "ids": json.loads(given["ids"]), "tombstones": tombstones}
    rows = db.ask(_READ, {**given, **lists})
    [(now, found_format, *rest)] = [row[3:] for row in rows if row[1] is None]
    return [(now, found_format, json.dumps(_objects(rows)["entry"]), *rest)]


def _load(db: MysqlSession, given: Given) -> list[Values]:
    names = [given["run"]] if "run" in given else json.loads(given["names"])
    rows = db.ask(_LOAD, {**given, "names": names})
    entries = _objects(row for row in rows if row[1] is not None)
    heads = (row for row in rows if row[1] is None)
    return [(run, now, json.dumps(entries[run]), *rest) for run, _, _, now, *rest in heads]


def _blobs(db: MysqlSession, given: Given) -> list[Values]:
    query = f"SELECT name, `blob` FROM failwell_entries WHERE {_RUN} AND name IN :names"
    rows = db.raw(db.render(query, {**given, "names": json.loads(given["names"])}))
    return [(bytes(name).decode(), blob and bytes(blob)) for name, blob in rows]


def _unused_tags(db: MysqlSession, given: Given) -> list[Values]:
    query = f"SELECT tag FROM {_TAGGED} AND at >= :since LIMIT 1"
    tags = json.loads(given["names"])
    used = _each(db, query, [{**given, "tag": tag} for tag in tags])
    return [(tag,) for tag in tags if (tag,) not in used]


def _count(db: MysqlSession, given: Given) -> list[Values]:
    query = f"SELECT :n, count(*) FROM {_TAGGED} AND at >= :low AND at < :high"
    return _each(db, query, [{**given, **one} for one in json.loads(given["ranges"])])


def _cuttings(db: MysqlSession, given: Given) -> list[Values]:
    runs = json.loads(given["names"])
    query = f"SELECT run, name, value FROM failwell_entries WHERE {_RUNS} AND {_SEARCHED}"
    found = _objects(db.ask(query, {**given, "names": runs}))
    keys = {run: found[run].pop(KEY, "") for run in dict.fromkeys(runs)}
    return [(run, f"{key}\n{''.join(map(str, found[run].values()))}") for run, key in keys.items()]


def _some_attempts(db: MysqlSession, given: Given) -> list[Values]:
    runs = json.loads(given["names"])
    query = f"""SELECT run, name, value FROM failwell_entries WHERE {_RUN} AND {_SEARCHED}
        ORDER BY name DESC LIMIT 150"""
    found = _objects(_each(db, query, [{**given, "run": run} for run in runs]))
    return [(run, json.dumps(found[run])) for run in runs]


# Writes


def _upsert(
    part: str, into: str, row: str, update: str, values: Callable[[Any, Given], Given]
) -> Routine:
    """Writes the list ``part`` as rows, in as many statements as it takes."""

    def upsert(db: MysqlSession, given: Given) -> list[Values]:
        items = json.loads(given[part])
        rows, size = [], 0
        for number, item in enumerate(items, 1):
            rows += [db.render(f"(:space, {row})", {**given, **values(item, given)})]
            size += len(rows[-1]) + 2
            if size > db.packet // 2 or number == len(items):
                db.raw(f"INSERT INTO {into} VALUES {', '.join(rows)} {_ON_DUPLICATE} {update}")
                rows, size = [], 0
        return []

    return Routine.of(upsert)


_ON_DUPLICATE = "ON DUPLICATE KEY UPDATE"
_INTO_NOTES = "failwell_notes (space, kind, name, value, number)"


def _replaced(*columns: str) -> str:
    return ", ".join(f"`{name}` = VALUES(`{name}`)" for name in columns)


def _entry(put: Given, given: Given) -> Given:
    start = put.get("start", 0) - 1
    blob = given["data"][start : start + put["size"]] if start >= 0 else None
    deadline = given["now"] + put["lease"] if "lease" in put else None
    return {"value": None, "boot": None, **put, "blob": blob, "deadline": deadline}


_PARTS: dict[str, str] = {
    "create": f"""
        INSERT INTO failwell_runs (space, run, {", ".join(COLUMNS)})
        VALUES (:space, :run, {", ".join(f":{name}" for name in COLUMNS)})""",
    "puts": _upsert(
        "puts",
        "failwell_entries (space, run, name, value, `blob`, deadline, boot)",
        ":run, :name, :value, :blob, :deadline, :boot",
        _replaced("value", "blob", "deadline", "boot"),
        _entry,
    ),
    "ids": _upsert(
        "ids", "failwell_ids (space, id, run)", ":id, :run", "id = id", lambda id, _: {"id": id}
    ),
    "tagged": _upsert(
        "tagged",
        "failwell_tags (space, run, tag, at)",
        ":run, left(:tag, 1400), :now",  # A damaged run may list a longer one.
        _replaced("at"),
        lambda tag, _: {"tag": tag},
    ),
    "notes": _upsert(
        "notes",
        _INTO_NOTES,
        f":kind, :name, :value, {CLOCK} + :later",
        _replaced("value", "number"),
        lambda note, _: {"value": None, **note},
    ),
    "tombstones": _upsert(
        "tombstones",
        _INTO_NOTES,
        "'tombstone', :name, :turn, :until",
        """value = greatest(CAST(value AS SIGNED), CAST(VALUES(value) AS SIGNED)),
            number = greatest(number, VALUES(number))""",
        lambda tombstone, _: tombstone,
    ),
    "deletes": _listing(
        f"DELETE FROM failwell_entries WHERE {_RUN} AND name IN :deletes", "deletes"
    ),
    "forget_ids": _listing(
        f"DELETE FROM failwell_ids WHERE {_RUN} AND id IN :forget_ids", "forget_ids"
    ),
    "allowed": _listing(f"DELETE FROM {_NOTES} 'forbidden' AND name IN :allowed", "allowed"),
    "untagged": _listing(
        f"DELETE FROM failwell_tags WHERE {_RUN} AND tag IN :untagged", "untagged"
    ),
    **{
        part: _listing(
            f"""INSERT IGNORE INTO failwell_tags (space, run, tag, at)
            SELECT space, run, {tag}, at FROM failwell_tags WHERE {_RUN} AND tag IN :{part}""",
            part,
        )
        for part, tag in COPIES.items()
    },
    "losses": f"""
        INSERT INTO {_INTO_NOTES} VALUES (:space, 'losses', '', :losses, {CLOCK})
        {_ON_DUPLICATE} {_replaced("number")},
            value = CAST(value AS SIGNED) + CAST(VALUES(value) AS SIGNED)""",
    "counter": f"""
        INSERT INTO {_INTO_NOTES} VALUES (:space, 'counter', :counter, NULL, 1)
        {_ON_DUPLICATE} number = number + 1""",
}


def _swap_memo(db: MysqlSession, given: Given) -> list[Values]:
    note = f"{_NOTES} :kind AND name = :name"
    put = f"INSERT INTO {_INTO_NOTES} VALUES (:space, :kind, :name, :new, NULL)"
    if not given["old"] and given["new"]:
        if not db.changes(put, given):
            return []
    elif not db.ask(f"SELECT 1 FROM {note} AND value = :old FOR UPDATE", given):
        return []
    elif given["new"]:
        db.ask(f"{put} {_ON_DUPLICATE} {_replaced('value')}", given)
    else:
        db.ask(f"DELETE FROM {note}", given)
    tag = (
        "DELETE FROM failwell_tags WHERE space = :space AND run = :name AND tag = 'memo:' || :kind"
    )
    if given["new"]:
        tag = f"""INSERT INTO failwell_tags (space, run, tag, at)
            VALUES (:space, :name, 'memo:' || :kind, {CLOCK} + :due)
            {_ON_DUPLICATE} {_replaced("at")}"""
    db.ask(tag, given)
    return [(1,)]


class MysqlStatements(Statements):
    """What is not named here is as on SQLite."""

    def __init__(self) -> None:
        super().__init__(postgres=False)
        self.one_writer, self.clock, self.now = False, CLOCK, f"SELECT {CLOCK}"
        self.swap_memo = Routine.of(_swap_memo)
        self.read, self.blobs = Routine.of(_read), Routine.of(_blobs)
        self.load = self.load_many = Routine.of(_load)
        self.unused_tags, self.count = Routine.of(_unused_tags), Routine.of(_count)
        self.cuttings, self.some_attempts = Routine.of(_cuttings), Routine.of(_some_attempts)
        heads = f"SELECT run, {', '.join(HEAD)} FROM failwell_runs WHERE {_RUNS}"
        self.heads = _listing(heads, "names")
        self.usage = f"""
            SELECT sum(data_length + index_length) FROM information_schema.tables
            WHERE table_schema = database() AND table_name IN {tuple(metadata.tables)}"""

    def alone(self, part: str) -> str:
        return _PARTS.get(part) or super().alone(part)

    def _joined(self, first: str, *rest: str) -> str:
        def joined(db: MysqlSession, given: Given) -> list[Values]:
            with nullcontext() if db.in_transaction else db.transaction():
                if not db.changes(self.alone(first), given):
                    return []
                for part in rest:
                    db.ask(self.alone(part), given)
            return [(1,)]

        return Routine.of(joined)
