"""The SQL that runs for every step. Lists travel as JSON, so each statement has one text."""

from collections.abc import Sequence
from functools import cache

from failwell.core.records import FORMAT, KEY
from failwell.core.search import texts
from failwell.store.interface import ASIDE, CAUSE, FIRST
from failwell.store.sql.schema import metadata

HEAD = ("state", "created", "updated", "task", "summary")
COLUMNS = (*HEAD, "open", "version", "revision", "care", "cancelled", "due", "tags")

#: The prefix of the entries that are blobs.
BLOB = "b:"
#: Before a step's or a fence's name, it asks for that one's tombstone: a note named RUN~NAME.
TOMBSTONE = "~"
#: The parts that copy a cause's tag with its time, each with the copy's name.
COPIES = {
    part: f"'{prefix}' || substr(tag, {len(CAUSE) + 1})"
    for part, prefix in (("firsts", FIRST), ("asides", ASIDE))
}

_RUN = "space = :space AND run = :run"
_BLOBS = f"{_RUN} AND name >= 'b:' AND name < 'b;'"
_FORMAT = "SELECT max(number) FROM failwell_notes WHERE space = '' AND kind = 'format'"
_FORBIDDEN = "failwell_notes WHERE space = :space AND kind = 'forbidden'"
_TOMBSTONES = "failwell_notes WHERE space = :space AND kind = 'tombstone'"


def _new_row(now: str) -> str:
    """A new run's ``COLUMNS``, whose times are given from 0."""
    times = dict.fromkeys(("created", "updated", "due"), f"{now} + ")
    times["revision"] = f"{now} * 1000 + "
    return ", ".join(f"{times.get(name, '')}:{name}" for name in COLUMNS)


class Statements:
    def __init__(self, postgres: bool) -> None:
        self.postgres = postgres
        #: A transaction locks the whole database, and so needs no other lock.
        self.one_writer = not postgres
        #: Given where ``memos`` has no statements for this database.
        self.swap_memo = ""
        if postgres:
            self.clock = "CAST(date_part('epoch', clock_timestamp()) * 1000 AS bigint)"
            # A worker that is paused inside a transaction must not keep its locks for ever.
            self.begin = (
                "BEGIN ISOLATION LEVEL READ COMMITTED; "
                "SET LOCAL idle_in_transaction_session_timeout = 5000"
            )
            self.has_tables = (
                "SELECT 1 FROM pg_class "
                "WHERE relname = 'failwell_notes' AND pg_table_is_visible(oid)"
            )
            self.set_up_lock = f"SELECT pg_try_advisory_xact_lock({0x6661696C77656C6C})"
            sizes = (f"pg_total_relation_size('{name}')" for name in metadata.tables)
            self.usage = f"SELECT {' + '.join(sizes)}"
        else:
            self.clock = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer)"
            self.begin = "BEGIN IMMEDIATE"
            self.has_tables = "SELECT 1 FROM sqlite_master WHERE name = 'failwell_notes'"
            self.set_up_lock = "SELECT 1"
            # The whole file: adding up the journal's rows would read them all.
            self.usage = """SELECT (page_count - freelist_count) * page_size
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        self.now = f"SELECT {self.clock}"
        self.format = _FORMAT
        self.set_format = "INSERT INTO failwell_notes VALUES ('', 'format', '', '', :format)"
        self._reads()
        self._searches()
        self.parts = self._parts()
        self.joined, self.started = cache(self._joined), cache(self._started)
        self.guessed = cache(self._guessed)

    def _texts(self, name: str) -> str:
        """A JSON list of strings, as the column ``given.value``."""
        if self.postgres:
            return f"json_array_elements_text(CAST(:{name} AS json)) AS given"
        return f"json_each(:{name}) AS given"

    def _rows(self, name: str, columns: str) -> str:
        """A JSON list of objects, as the table ``given``."""
        if self.postgres:
            return f"json_to_recordset(CAST(:{name} AS json)) AS given({columns})"
        names = [column.split()[0] for column in columns.split(",")]
        picked = ", ".join(f"json_extract(value, '$.{one}') AS {one}" for one in names)
        return f"(SELECT {picked} FROM json_each(:{name})) AS given"

    def _object(self, name: str, value: str) -> str:
        function = "json_object_agg" if self.postgres else "json_group_object"
        return f"CAST({function}({name}, CAST({value} AS text)) AS text)"

    def _reads(self) -> None:
        columns = ", ".join(COLUMNS)
        # One look-up for each name: given a list, a planner may read all of a wide run instead.
        entry = f"FROM failwell_entries WHERE {_RUN} AND name = given.value"
        tombstone = f"FROM {_TOMBSTONES} AND name = :run || given.value"
        value = f"""CASE WHEN substr(given.value, 1, 1) = '{TOMBSTONE}'
            THEN (SELECT value {tombstone}) ELSE (SELECT value {entry}) END"""
        self.lock = f"SELECT 1 FROM failwell_runs WHERE {_RUN} FOR UPDATE"
        self.read = f"""
            SELECT {self.clock}, ({_FORMAT} AND name = ''),
                (SELECT {self._object("given.value", value)}
                    FROM {self._texts("names")}),
                {columns},
                (SELECT max((SELECT 1 FROM {_FORBIDDEN} AND name = given.value))
                    FROM {self._texts("ids")})
            FROM (SELECT 1) AS one LEFT JOIN failwell_runs ON {_RUN}"""
        load = f"""
            SELECT run, {self.clock},
                (SELECT {self._object("name", "value")} FROM failwell_entries
                    WHERE space = :space AND run = runs.run),
                {columns}
            FROM failwell_runs AS runs WHERE space = :space"""
        self.load = f"{load} AND run = :run"
        self.load_many = f"{load} AND run IN (SELECT value FROM {self._texts('names')})"
        self.blobs = f"SELECT given.value, (SELECT blob {entry}) FROM {self._texts('names')}"
        self.blob_names = f"SELECT name FROM failwell_entries WHERE {_BLOBS}"
        self.heads = f"""
            SELECT run, {", ".join(HEAD)} FROM failwell_runs
            WHERE space = :space AND run IN (SELECT value FROM {self._texts("names")})"""
        self.find = """
            SELECT run FROM failwell_ids AS ids WHERE space = :space AND id = :id
            ORDER BY coalesce((SELECT created FROM failwell_runs
                WHERE space = :space AND run = ids.run), 0) DESC, run DESC
            LIMIT :limit"""
        tagged = "FROM failwell_tags WHERE space = :space AND tag ="
        self.unused_tags = f"""
            SELECT given.value FROM {self._texts("names")}
            WHERE (SELECT 1 {tagged} given.value AND at >= :since ORDER BY at DESC LIMIT 1)
                IS NULL"""
        self.count = f"""
            SELECT n, (SELECT count(*) {tagged} given.tag AND at >= low AND at < high)
            FROM {self._rows("ranges", "n integer, tag text, low bigint, high bigint")}"""

    def _searches(self) -> None:
        of_run = "FROM failwell_entries WHERE space = :space AND run = given.value"
        starts = ", ".join(f"'{start}'" for start in texts.FIELDS)
        # One range of the index, which ends before the steps' states and plans.
        own = f"""{of_run} AND name >= '{min(texts.FIELDS)}' AND name <= '{KEY}'
            AND (substr(name, 1, 2) IN ({starts}) OR name = '{KEY}')"""
        cut, joined = "whole", "group_concat"
        if self.postgres:
            # Most of a failure's record is its traceback. Only one with loops has several errors.
            members = " || ".join(
                f"""'"{name}"\\:"' || split_part(split_part(whole, '"{name}"\\:"', 2), '","', 1)
                    || '","'"""
                for name in texts.KINDS
            )
            cut = f"""CASE WHEN strpos(whole, '"loops"') > 0 THEN whole ELSE {members} END"""
            joined = "string_agg"
        # The copy and the limit keep PostgreSQL from decompressing a value for each look at it.
        self.cuttings = f"""
            SELECT given.value, (
                SELECT coalesce(max(CASE WHEN name = '{KEY}' THEN whole END), '') || '\n' ||
                    coalesce({joined}(CASE WHEN name <> '{KEY}' THEN {cut} END, ''), '')
                FROM (SELECT name, value || '' AS whole {own} LIMIT {2**31}) AS own)
            FROM {self._texts("names")}"""
        self.some_attempts = f"""
            SELECT given.value, (SELECT {self._object("name", "value")}
                FROM (SELECT name, value {own} ORDER BY name DESC LIMIT 150) AS own)
            FROM {self._texts("names")}"""

    def _parts(self) -> dict[str, str]:
        """The writes that an edit may need, by the parameter that each one takes.

        The run's row comes first, and is written only if nobody has changed it since it was read.
        ``{saved}`` stands for the condition that it was.
        """
        entries = "name text, value text, start integer, size integer, lease bigint, boot text"
        most = "greatest" if self.postgres else "max"
        seen = f"""
            UPDATE failwell_runs SET {", ".join(f"{name} = :{name}" for name in COLUMNS)}
            WHERE {_RUN} AND revision = :seen"""
        return {
            "create": f"""
                INSERT INTO failwell_runs (space, run, {", ".join(COLUMNS)})
                VALUES (:space, :run, {", ".join(f":{name}" for name in COLUMNS)})
                ON CONFLICT DO NOTHING""",
            "seen": seen,
            "assumed": f"""{seen} AND ({_FORMAT} AND name = '') = {FORMAT}
                AND NOT EXISTS (
                    SELECT 1 FROM failwell_entries WHERE {_RUN} AND name = :assumed)""",
            "puts": f"""
                INSERT INTO failwell_entries (space, run, name, value, blob, deadline, boot)
                SELECT :space, :run, name, value, substr(:data, start, size), :now + lease, boot
                FROM {self._rows("puts", entries)} WHERE {{saved}}
                ON CONFLICT (space, run, name) DO UPDATE SET value = excluded.value,
                    blob = excluded.blob, deadline = excluded.deadline, boot = excluded.boot""",
            "delete": f"DELETE FROM failwell_entries WHERE {_RUN} AND name = :delete AND {{saved}}",
            "deletes": f"""
                DELETE FROM failwell_entries
                WHERE {_RUN} AND name IN (SELECT value FROM {self._texts("deletes")})
                AND {{saved}}""",
            "delete_blobs": f"DELETE FROM failwell_entries WHERE {_BLOBS} AND {{saved}}",
            "ids": f"""
                INSERT INTO failwell_ids (space, id, run)
                SELECT :space, value, :run FROM {self._texts("ids")} WHERE {{saved}}
                ON CONFLICT DO NOTHING""",
            "forget_ids": f"""
                DELETE FROM failwell_ids
                WHERE {_RUN} AND id IN (SELECT value FROM {self._texts("forget_ids")})
                AND {{saved}}""",
            "allowed": f"""
                DELETE FROM {_FORBIDDEN}
                AND name IN (SELECT value FROM {self._texts("allowed")}) AND {{saved}}""",
            "tagged": f"""
                INSERT INTO failwell_tags (space, run, tag, at)
                SELECT :space, :run, value, :now FROM {self._texts("tagged")} WHERE {{saved}}
                ON CONFLICT (space, run, tag) DO UPDATE SET at = excluded.at""",
            **{
                part: f"""
                INSERT INTO failwell_tags (space, run, tag, at)
                SELECT space, run, {tag}, at FROM failwell_tags
                WHERE {_RUN} AND tag IN (SELECT value FROM {self._texts(part)})
                AND {{saved}} ON CONFLICT DO NOTHING"""
                for part, tag in COPIES.items()
            },
            "untagged": f"""
                DELETE FROM failwell_tags
                WHERE {_RUN} AND tag IN (SELECT value FROM {self._texts("untagged")})
                AND {{saved}}""",
            "notes": f"""
                INSERT INTO failwell_notes (space, kind, name, value, number)
                SELECT :space, kind, name, value, {self.clock} + later
                FROM {self._rows("notes", "kind text, name text, value text, later bigint")}
                WHERE {{saved}}
                ON CONFLICT (space, kind, name)
                DO UPDATE SET value = excluded.value, number = excluded.number""",
            "tombstones": f"""
                INSERT INTO failwell_notes AS old (space, kind, name, value, number)
                SELECT :space, 'tombstone', name, turn, until
                FROM {self._rows("tombstones", "name text, turn text, until bigint")} WHERE true
                ON CONFLICT (space, kind, name) DO UPDATE SET
                    value = {most}(CAST(old.value AS bigint), CAST(excluded.value AS bigint)),
                    number = {most}(old.number, excluded.number)""",
            "losses": f"""
                INSERT INTO failwell_notes AS old (space, kind, name, value, number)
                VALUES (:space, 'losses', '', :losses, {self.clock})
                ON CONFLICT (space, kind, name) DO UPDATE SET number = excluded.number,
                    value = CAST(old.value AS bigint) + CAST(excluded.value AS bigint)""",
            "counter": """
                INSERT INTO failwell_notes (space, kind, name, number)
                SELECT :space, 'counter', :counter, 1 WHERE {saved}
                ON CONFLICT (space, kind, name) DO UPDATE SET number = failwell_notes.number + 1""",
        }

    def alone(self, part: str) -> str:
        return self.parts[part].format(saved="true")

    def _joined(self, first: str, *rest: str) -> str:
        """The parts as one PostgreSQL statement, which is atomic with no transaction around it."""
        others = self._if_saved(rest)
        return f"WITH saved AS ({self.parts[first]} RETURNING 1){others} SELECT 1 FROM saved"

    def _if_saved(self, parts: Sequence[str]) -> str:
        saved = "EXISTS (SELECT FROM saved)"
        return "".join(f", {name}_ AS ({self.parts[name].format(saved=saved)})" for name in parts)

    def _guessed(self, new: bool, *rest: str) -> str:
        """``read``, and a write if that finds what was guessed, as one PostgreSQL statement.

        The run is taken to be ``new``, or else to be running, to have these tags and to keep a step
        open. Its entries are ``:expected``, or else ``:unopened``, where the step is not yet open.
        It gives whether it wrote and the run as it is now, or nothing if another wrote meanwhile.
        """
        columns = ", ".join(COLUMNS)
        if new:
            fits = "revision IS NULL"
            save = f"""INSERT INTO failwell_runs (space, run, {columns})
                SELECT :space, :run, {_new_row("now")} FROM fits ON CONFLICT DO NOTHING"""
        else:
            fits = """state = 'running' AND open + :opened > 0
                AND string_to_array(tags, chr(31)) @> string_to_array(:tags, chr(31))"""
            save = f"""UPDATE failwell_runs SET
                    open = open + :opened + (SELECT unopened FROM fits),
                    version = coalesce(version, 0) + 1, revision = revision + 1,
                    updated = (SELECT now FROM fits), care = greatest(care, :care),
                    task = coalesce(nullif(task, ''), :task)
                WHERE {_RUN} AND revision = (SELECT revision FROM fits)"""
        return f"""
            WITH seen (now, format, found, {columns}, forbidden) AS ({self.read}),
            fits AS (
                SELECT now, revision, CAST(entries <> CAST(:expected AS jsonb) AS int) AS unopened
                FROM seen, jsonb_strip_nulls(CAST(found AS jsonb)) AS entries
                WHERE format = {FORMAT} AND forbidden IS NULL AND {fits}
                AND entries IN (CAST(:expected AS jsonb), CAST(:unopened AS jsonb))),
            saved AS ({save} RETURNING {columns})
            {self._if_saved(rest).replace(":now", "(SELECT now FROM fits)")}
            SELECT true, now, {FORMAT}, NULL, saved.*, NULL FROM fits, saved
            UNION ALL SELECT false, * FROM seen WHERE NOT EXISTS (SELECT FROM fits)"""

    def _started(self, *rest: str) -> str:
        """Makes a run and its memos with no read, on PostgreSQL. Its times are given from 0.

        It writes nothing unless the run is new, none of its ids is forbidden, and its last memo
        is free.
        """
        clock = self.clock.replace("clock_timestamp", "statement_timestamp")
        memos = self._rows("memos", "kind text, name text, new text, due bigint, last boolean")
        note = """INSERT INTO failwell_notes (space, kind, name, value)
            SELECT :space, kind, name, new FROM memos"""
        return f"""
            WITH memos AS (SELECT * FROM {memos}),
            free AS (SELECT WHERE ({_FORMAT} AND name = '') = {FORMAT}
                AND NOT EXISTS (SELECT FROM failwell_runs WHERE {_RUN})
                AND (SELECT max((SELECT 1 FROM {_FORBIDDEN} AND name = given.value))
                    FROM {self._texts("ids")}) IS NULL),
            won AS ({note}, free WHERE last ON CONFLICT DO NOTHING RETURNING 1),
            saved AS (INSERT INTO failwell_runs (space, run, {", ".join(COLUMNS)})
                SELECT :space, :run, {_new_row(clock)} FROM free
                WHERE EXISTS (SELECT FROM won) OR NOT EXISTS (SELECT FROM memos)
                ON CONFLICT DO NOTHING RETURNING 1),
            noted AS ({note}, saved WHERE NOT last),
            timed AS (INSERT INTO failwell_tags (space, run, tag, at)
                SELECT :space, name, 'memo:' || kind, {clock} + due FROM memos, saved
                ON CONFLICT (space, run, tag) DO UPDATE SET at = excluded.at)
            {self._if_saved(rest).replace(":now", clock)} SELECT 1 FROM saved"""
