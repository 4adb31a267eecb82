"""Servers' contents as JSON that any version of them can load, with every time moved on."""

import json
import re
import time
from datetime import datetime, timedelta
from pathlib import Path

import redis
import sqlalchemy

FIXTURES = Path(__file__).parent / "fixtures"
#: In seconds: how long ago a fixture seems to have been taken.
AGE = 1200

# One character for each byte, so that text stays readable and anything else survives.
_BYTES = {"decode_responses": True, "encoding": "latin-1"}
_TIME = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)|(?<![\w.])(?P<seconds>\d{10})(?=(\d{3}){0,2}\b)"
)


def read(store):
    fixture = json.loads((FIXTURES / f"{store}.json").read_text())
    return shifted(fixture, fixture["taken"], int(time.time()) - AGE - fixture["taken"])


def shifted(value, near, by):
    """Moves ISO dates, and Unix times (in s, ms or µs) within a month of ``near``."""

    def move(found):
        if date := found["date"]:
            return (datetime.fromisoformat(date) + timedelta(seconds=by)).isoformat()
        seconds = int(found["seconds"])
        return str(seconds + by) if abs(seconds - near) < 30 * 86400 else found[0]

    if isinstance(value, dict):
        return {shifted(key, near, by): shifted(item, near, by) for key, item in value.items()}
    if isinstance(value, list):
        return [shifted(item, near, by) for item in value]
    if type(value) in (str, int, float):
        return type(value)(_TIME.sub(move, str(value)))
    return value


def dump_redis(url):
    with redis.Redis.from_url(url, **_BYTES) as client:
        readers = {
            "string": client.get,
            "hash": client.hgetall,
            "list": lambda key: client.lrange(key, 0, -1),
            "set": lambda key: sorted(client.smembers(key)),
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        kinds = {key: client.type(key) for key in sorted(client.keys())}
        return {
            key: {"type": kind, "ttl": client.ttl(key), "value": readers[kind](key)}
            for key, kind in kinds.items()
        }


def load_redis(url, keys):
    with redis.Redis.from_url(url, **_BYTES) as client:
        writers = {
            "string": client.set,
            "hash": lambda key, value: client.hset(key, mapping=value),
            "list": lambda key, value: client.rpush(key, *value),
            "set": lambda key, value: client.sadd(key, *value),
            "zset": client.zadd,
        }
        for key, entry in keys.items():
            writers[entry["type"]](key, entry["value"])
            if entry["ttl"] > 0:
                client.expire(key, entry["ttl"])


def _engine(url):
    return sqlalchemy.create_engine(url.removeprefix("db+"), poolclass=sqlalchemy.NullPool)


def dump_sql(url, metadata):
    engine, tables = _engine(url), metadata.sorted_tables
    schema = [sqlalchemy.schema.CreateTable(table) for table in tables]
    schema += [sqlalchemy.schema.CreateIndex(index) for table in tables for index in table.indexes]

    def plain(row):
        return [one.decode("latin-1") if isinstance(one, bytes) else one for one in row]

    with engine.connect() as connection:
        rows = {one.name: list(map(plain, connection.execute(one.select()))) for one in tables}
    return {"schema": [" ".join(str(one.compile(engine)).split()) for one in schema], "rows": rows}


def load_sql(url, dump):
    with _engine(url).begin() as connection:
        for statement in dump["schema"]:
            connection.exec_driver_sql(statement)
        for name, rows in dump["rows"].items():
            table = sqlalchemy.Table(name, sqlalchemy.MetaData(), autoload_with=connection)
            connection.execute(table.insert(), [_typed(table, row) for row in rows])


def _typed(table, row):
    return {
        column.name: value.encode("latin-1")
        if value is not None and column.type.python_type is bytes
        else value
        for column, value in zip(table.columns, row, strict=True)
    }


def dump_results(backend):
    """By way of Celery, whose own table differs between its versions."""
    with _engine(backend.url).connect() as connection:
        ids = connection.exec_driver_sql("SELECT task_id FROM celery_taskmeta").scalars().all()
    metas = {id: backend.get_task_meta(id) for id in sorted(ids)}
    return {
        id: [meta["status"], backend.encode_result(meta["result"], meta["status"])]
        for id, meta in metas.items()
    }


def load_results(backend, results):
    for id, (state, result) in results.items():
        failed = state in backend.EXCEPTION_STATES
        backend.store_result(id, backend.exception_to_python(result) if failed else result, state)
