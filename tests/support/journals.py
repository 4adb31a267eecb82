"""Real journals of each kind, short ways to write to them, and a look behind the interface."""

import itertools
import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import redis
import sqlalchemy as sa
from celery import Celery

from failwell.adapters.journal import locate
from failwell.core import records
from failwell.settings import Settings
from failwell.store.interface import Change, Claim, Close

KINDS = ("redis", "postgres", "sqlite", "mysql")
HOUR = 3_600_000
_TABLES = ("runs", "entries", "ids", "tags", "notes")
_numbers = itertools.count()
_shared_databases = {}


def location_of(url):
    app = Celery(broker="memory://", set_as_current=False)
    return locate(app, Settings(backend=url))


def run_sql(url, statement):
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


class Place(ExitStack):
    """An empty journal. Making a server's database is slow, so only ``own`` ones get theirs."""

    def __init__(self, request, kind, own=False):
        super().__init__()
        self.kind, self.namespace = kind, f"app{next(_numbers)}"
        if kind == "sqlite":
            self.url = f"sqlite:///{request.getfixturevalue('tmp_path')}/{self.namespace}.db"
        elif kind in ("postgres", "mysql") and not own:
            server = request.getfixturevalue(f"{kind}_server")
            if server not in _shared_databases:
                _shared_databases[server] = server.fresh()
            self.url = _shared_databases[server]
        else:
            self.url = request.getfixturevalue(f"{kind}_server").fresh()
        self.location = location_of(self.url)
        self.prefix, self._redis_url = f"failwell:{self.namespace}:", self.url
        if kind == "cluster":
            self.kind, self.prefix = "redis", f"failwell:{{{self.namespace}}}:"
            self._redis_url = request.getfixturevalue("cluster_server").primary(self.namespace).url
        self.store = self.open()

    def open(self, namespace=None):
        store = self.location.open(namespace or self.namespace, 60)
        self.callback(store.disconnect)
        return store

    def redis(self):
        return self.enter_context(redis.Redis.from_url(self._redis_url))

    def sql(self, statement, **parameters):
        with sa.create_engine(self.url, poolclass=sa.NullPool).begin() as connection:
            result = connection.execute(sa.text(statement), {"space": self.namespace, **parameters})
            return [tuple(map(self._plain, row)) for row in result] if result.returns_rows else None

    def _plain(self, value):
        """MySQL's texts are bytes."""
        is_text = self.kind == "mysql" and isinstance(value, bytes)
        return value.decode(errors="surrogateescape") if is_text else value

    def contents(self):
        """Everything that is stored for this namespace."""
        if self.kind == "redis":
            client = self.redis()
            names = client.keys(self.prefix + "*")
            return {name.decode().removeprefix(self.prefix): _value(client, name) for name in names}
        query = "SELECT * FROM failwell_{} WHERE space = :space"
        rows = {table: sorted(map(_text, self.sql(query.format(table)))) for table in _TABLES}
        return {table: found for table, found in rows.items() if found}

    def leftovers(self):
        """What is stored, apart from the totals that outlive their runs."""
        found = self.contents()
        if all("'counter'" in note for note in found.get("notes", ())):
            found.pop("notes", None)
        return sorted(found.keys() - {"format", "counters", "usage"})


def _value(client, name):
    """A large hash is dumped in an order that changes as it is read."""
    return client.hgetall(name) if client.type(name) == b"hash" else client.dump(name)


def _text(values):
    return str([bytes(value) if isinstance(value, memoryview) else value for value in values])


def row(step_key, state, **more):
    return json.dumps({"id": step_key, "task": "shop.pay", "state": state, **more})


def claim(run="run", step_key="a", attempt_number=0, owner="boot.1", **more):
    more.setdefault("lease", HOUR)
    return Claim(
        run,
        step_key,
        attempt_number,
        owner,
        row(step_key, "running", turn=attempt_number),
        **more,
    )


def close(
    run="run",
    step_key="a",
    attempt_number=0,
    owner="boot.1",
    children="",
    state="succeeded",
    **more,
):
    more.setdefault("lease", HOUR)
    rows = {child: row(child, "queued") for child in children}
    return Close(
        run,
        step_key,
        attempt_number,
        owner,
        row(step_key, state, turn=attempt_number),
        children=rows,
        **more,
    )


def end(store, run, state="failed", message=b"message", cause="boom", task="shop.pay"):
    """A run of one step, from its claim to its ending. Returns the causes that it opened."""
    about = {"ids": [f"{run}-step"], "tags": [f"task:{task}"], "task": task}
    store.claim(claim(run, blobs={"m:a": message}, **about))
    if state == "succeeded":
        store.close(close(run, count=f"succeeded {task}"))
        return []
    options = {"finish_by": records.FINISH, "keep_message": True, "count": f"{state} {task}"}
    store.close(close(run, state=state, **options))
    change = Change(state=state, summary="{}", due=-1, causes={cause: f"about {cause}"})
    return store.update(run, change).opened


def next_millisecond(store):
    """Runs are ordered by the store's clock, so tests of order need it to have moved."""
    before = store.now()
    while store.now() == before:
        pass
    return before + 1


def ids(heads):
    return [head.id for head in heads]


def in_threads(work, count):
    barrier = threading.Barrier(count)

    def start(number):
        barrier.wait(60)
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


def in_processes(work, count):
    """Forked, as a worker's pool is."""
    context = multiprocessing.get_context("fork")
    barrier, answers = context.Barrier(count), context.Queue()

    def start(number):
        try:
            barrier.wait(60)
            answers.put((number, work(number), None))
        except BaseException as error:
            answers.put((number, None, repr(error)))

    processes = [context.Process(target=start, args=(n,), daemon=True) for n in range(count)]
    for process in processes:
        process.start()
    found = sorted(answers.get(timeout=90) for _ in processes)
    for process in processes:
        process.join()
    assert [error for *_, error in found if error] == []
    return [answer for _, answer, _ in found]
