"""The written schema names what the code stores, no more and no less."""

import json
import re
from dataclasses import fields
from pathlib import Path

from failwell.core import records, ticket
from failwell.core.attempts import AttemptRecord
from failwell.core.records import StepState
from failwell.store import interface
from failwell.store.interface import Swap, Tombstone
from failwell.store.redis import runs
from failwell.store.spool import Spool
from failwell.store.sql.schema import metadata
from support.journals import HOUR, Place, claim, close, end

PAGE = (Path(__file__).parents[2] / "docs/contributing/format.md").read_text()


def table(heading):
    """The words in backticks, by row and cell."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", PAGE, re.MULTILINE | re.DOTALL)[1]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.*?)`", cell) for cell in row] for row in rows]


def names(heading):
    return [row[0][0] for row in table(heading)]


def constants(module):
    found = vars(module).items()
    return {one for name, one in found if re.fullmatch("[A-Z][A-Z_]+", name) and type(one) is str}


def test_step_states_and_tickets():
    assert names("Step states") == [*StepState._fields]
    assert names("The ticket") == [*ticket.Ticket._fields]
    assert {*names("Flags")} == {flag for flag in constants(ticket) if re.fullmatch("[a-z]", flag)}


def test_statuses_fields_blobs_and_tags():
    written = {*names("Statuses"), *names("Fields"), *names("Blobs")}
    assert written == constants(records) - {records.STEP} | {interface.DISMISSED, "parent"}
    closes = {interface.RETRIED, interface.RELEASED, interface.CRASHED, interface.OVERTAKEN}
    assert {*names("Tags")} == constants(interface) - closes


def test_attempt_records():
    written = {field: stored for [stored], [field], _ in table("Attempt records")}
    assert {*written} == {one.name for one in fields(AttemptRecord)} - {"step_key", "unknown"}
    for field, stored in written.items():
        value = claim() if field == "error" else 1  # Anything with attributes.
        assert [*json.loads(AttemptRecord(**{field: value}).dump())] == [stored]


def test_sql_tables():
    written = {name: columns for [name], columns, _ in table("SQL tables")}
    assert written == {name: one.columns.keys() for name, one in metadata.tables.items()}


def test_the_spool(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spool = Spool("journal")
    spool.put([claim(), close()])
    [file] = spool.files()
    assert {*names("The spool")} == {
        name for _, one in json.loads(file.read_text()) for name in one
    }


def use_everything(store):
    end(store, "failed")
    store.claim(claim("held", blobs={"m:a": b"1"}))
    store.beat("boot", "{}", HOUR)
    store.forbid(["id"])
    store.add_revokes(["id"], HOUR)
    store.add_tombstones([Tombstone("gone", "a", 0, 2**50)])
    store.swap_memos([Swap(kind, "name", "", "{}") for kind in names("Memos")])
    store.add_losses(1)
    store.pack(0, 9)


def test_redis_keys(request):
    entries = {*runs.HEAD, *runs.BOOKKEEPING, runs.IDS, runs.TASK_TAG, runs.CUTTINGS, runs.CHUNK}
    assert {*names("A run's hash")} == entries
    with Place(request, "redis") as place:
        use_everything(place.store)
        stored = {key.partition(":")[0] for key in place.contents()}
    written = {key.partition(":")[0] for key in names("Redis keys")}
    assert stored == written - {"frames", "scrub", "present"}


def test_sql_notes(request):
    with Place(request, "sqlite") as place:
        use_everything(place.store)
        stored = {kind for (kind,) in place.sql("SELECT kind FROM failwell_notes")}
    assert stored == {*names("Notes")} - {"present"}
