"""The journal's tables. ``space`` keeps apps that share a database apart."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)
from sqlalchemy.schema import SchemaItem

metadata = MetaData()

# Byte order, so that a range of ids is a prefix search whatever the database's locale.
_KEY = Text().with_variant(Text(collation="C"), "postgresql")


def _table(name: str, keys: str, *rest: SchemaItem) -> Table:
    key_columns = [Column(key, _KEY, primary_key=True) for key in ("space", *keys.split())]
    return Table(f"failwell_{name}", metadata, *key_columns, *rest)


def _partial(name: str, column: str, *columns: str) -> Index:
    """Only a statement that asks about ``column`` can use it, so no other is misled by it."""
    where = text(f"{column} IS NOT NULL")
    return Index(name, "space", *(columns or [column]), postgresql_where=where, sqlite_where=where)


runs = _table(
    "runs",
    "run",
    Column("state", Text),
    Column("open", Integer),
    Column("version", Integer),
    # Moves on with every write, where ``version`` does only with activity.
    Column("revision", BigInteger, nullable=False),
    Column("care", Integer),
    Column("cancelled", Boolean),
    Column("created", BigInteger),
    Column("updated", BigInteger),
    Column("due", BigInteger),
    Column("task", Text),
    Column("summary", Text),
    Column("tags", Text),
    _partial("failwell_runs_due", "due"),
)
#: A run's step states (``t:``), fields and blobs.
entries = _table(
    "entries",
    "run name",
    Column("value", Text),
    Column("blob", LargeBinary),
    # Set while a step is held: when its owner counts as dead, unless it beats.
    Column("deadline", BigInteger),
    Column("boot", Text),
    _partial("failwell_entries_deadline", "deadline"),
)
ids = _table("ids", "id run", Index("failwell_ids_run", "run"))
tags = _table(
    "tags",
    "run tag",
    Column("at", BigInteger),
    _partial("failwell_tags_at", "at", "tag", "at", "run"),
)
#: Everything that belongs to no run: the format, workers, forbidden ids, causes and counters.
notes = _table("notes", "kind name", Column("value", Text), Column("number", BigInteger))
