"""Times every page and listing on a journal full of unsuccessful runs.

A real worker ends a few workflows badly, and the database itself copies those runs. Each figure
is one whole request or command inside this process, with its queries but without Python's start.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
import time
from contextlib import suppress
from html import unescape
from types import SimpleNamespace
from typing import NamedTuple

import psutil
import redis
import sqlalchemy as sa
from celery import chain
from click.testing import CliRunner

from failwell.cli import failwell as command
from failwell.context import AppContext
from failwell.operate import browse
from failwell.operate.batch import choosing, driving, steering
from failwell.operate.bulk import Action
from failwell.operate.paging import Cursor
from failwell.store.sql.schema import metadata
from failwell.web import wsgi_app
from lab import Lab
from support import Postgres, Redis, forget_celery_environment

TARGET_MS = 200
#: It is many requests, so the target is not for it.
WHOLE_SEARCH = "every part of /search?id=nowhere"
#: The copies end within the last 20 hours, so the histograms have to count every one.
SPREAD_MS = 20 * 3600 * 1000
TASKS = ("step", "late", "retry_if_lost", "unsaved", "silent")
FAULTS = ("exception", "quota", "exit", "retries", "reject", "stop")

_COPY_IN_REDIS = """
local run, prefix, ids = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
for n = tonumber(ARGV[4]), tonumber(ARGV[5]) do
  local hash = redis.sha1hex(run .. n)
  local copy = string.sub(hash, 1, 8) .. string.sub(run, 9, 24) .. string.sub(hash, 9, 20)
  local age = tonumber(string.sub(hash, 21, 27), 16) % tonumber(ARGV[6])
  for _, kind in ipairs({'run:', 'saved:'}) do
    redis.call('COPY', prefix .. kind .. run, prefix .. kind .. copy)
  end
  for _, tag in ipairs(KEYS) do
    redis.call('ZADD', tag, redis.call('ZSCORE', tag, run) - age, copy)
  end
  for _, id in ipairs(ids) do
    redis.call('ZADD', prefix .. 'ids', 0, (id == run and copy or hash .. id) .. '\\31' .. copy)
  end
end
"""


def copy_in_redis(url, shares, namespace="lab"):
    with redis.Redis.from_url(url, socket_timeout=600) as client:
        prefix = f"failwell:{namespace}:"
        tags = list(client.scan_iter(f"{prefix}tag:*"))
        ids = [entry.decode().split("\x1f") for entry in client.zrange(f"{prefix}ids", 0, -1)]
        for run, copies in shares.items():
            own_tags = [tag for tag in tags if client.zscore(tag, run) is not None]
            own_ids = json.dumps([id for id, owner in ids if owner == run])
            for first in range(1, copies + 1, 5000):
                arguments = run, prefix, own_ids, first, min(first + 4999, copies), SPREAD_MS
                client.eval(_COPY_IN_REDIS, len(own_tags), *own_tags, *arguments)


def copy_in_postgres(url, shares):
    age = f"abs(hashtext(run || n)::bigint) % {SPREAD_MS}"
    changed = {
        "run": "md5(run || n)::uuid::text",
        "id": "md5(id || n)::uuid::text",
        **{column: f"{column} - {age}" for column in ("at", "created", "updated")},
    }
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as db:
        for table in metadata.sorted_tables:
            if "run" in table.c:
                names = [f'"{column.name}"' for column in table.c]
                values = [changed.get(name.strip('"'), name) for name in names]
                insert = sa.text(
                    f"INSERT INTO {table.name} ({', '.join(names)}) SELECT {', '.join(values)} "
                    f"FROM {table.name}, generate_series(1, :copies) AS n WHERE run = :run"
                )
                db.execute(insert, [{"run": run, "copies": n} for run, n in shares.items()])
        # As autovacuum would have done while the journal grew.
        db.execute(sa.text("VACUUM ANALYZE"))
    engine.dispose()


def fill(lab, url, size):
    """Half of the runs have one cause, as after an outage. The others share the rest."""
    results = []
    with lab.worker():
        for task, fault in itertools.product(TASKS, FAULTS):
            case = lab.case()
            workflow = chain(case.step("a"), case.step("b", fault, task), case.step("c"))
            results.append(workflow.delay())
        outage, *others = [lab.ended(result).id for result in results]
    copies = size - len(results)
    shares = dict.fromkeys(others, copies // 2 // len(others))
    shares[outage] = copies - sum(shares.values())
    (copy_in_redis if url.startswith("redis") else copy_in_postgres)(url, shares)
    context = AppContext.of(lab.app)
    assert sum(browse.totals(context).values()) == size
    assert sum(cause.runs for cause in browse.causes(context)) == size


def subjects(app):
    """Each page and listing by name, as a function that fails unless it works."""
    context = AppContext.of(app)
    cause, *_, smallest = (one.id for one in browse.causes(context))
    run = browse.runs(context, browse.Filter(cause=cause), limit=10)[-1].id
    client = wsgi_app(app, authorize=lambda request: True).test_client()

    def get(path):
        response = client.get(path, follow_redirects=True)
        assert response.status_code == 200, response.text
        return response.text

    def get_every_part(path):
        while onward := re.search('id="onward" href="([^"]*)', get(path)):
            path = unescape(onward[1])

    def type_in(line):
        # As on a terminal, where there is more to lay out than in a pipe.
        options = {"obj": SimpleNamespace(app=app), "env": {"FORCE_COLOR": "1"}}
        result = CliRunner().invoke(command, line.split(), **options)
        assert result.exit_code == 0, result.output

    pages = (
        "/",
        "/causes/{cause}",
        "/causes/{cause}/resume",
        "/causes/{smallest}/dismiss",
        "/runs",
        "/runs?after={cursor}",
        "/runs?state=failed&task=lab.step&since=12h",
        "/runs?state=stopped&cause={cause}",
        "/runs?task=lab.late&cause={cause}",
        "/runs/{run}",
        "/search?id={prefix}",
        # Words that no run has, that look like the start of an id, and that every run has.
        "/search?id=nowhere",
        "/search?id=nowhere&part={cursor}",
        "/search?id=137",
        "/search?id=name=b",
        "/actions/{action}",
        "/metrics",
    )
    lines = (
        "causes",
        "causes --json",
        "runs",
        "runs --state failed,stopped --since 12h",
        "runs --cause {cause} --task lab.step --json",
        "runs --cause {cause} --task lab.late",
        "show {prefix}",
        "show {cause}",
    )
    # Stopped before its first run, so that the journal stays as it is.
    action = Action("resume", id="0123456789abcdef")
    steering.begin(context, action, choosing.runs_of(context, cause, "resume"), "benchmark")
    steering.stop(context, action.id, "It is only to be shown.")
    driving.Driver(context, action.id, "benchmark").advance()
    now = context.store.now()
    cursor = Cursor(now, now - SPREAD_MS // 2, run)
    ids = {"cause": cause, "run": run, "prefix": run[:8], "cursor": cursor, "smallest": smallest}
    ids["action"] = action.id
    return {
        **{f"GET {path}": (get, path.format(**ids)) for path in pages},
        **{line: (type_in, line.format(**ids)) for line in lines},
        WHOLE_SEARCH: (get_every_part, "/search?id=nowhere"),
    }


class Timing(NamedTuple):
    """In milliseconds. On a busy machine only ``cpu`` means much."""

    median: float
    worst: float
    #: The mean, of this process and the journal's server together.
    cpu: float


def cpu_seconds(server):
    main = psutil.Process(server.pid)
    total = 0.0
    for process in (*main.children(), main):
        # A child that has ended counts in its parent's times.
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def time_one(call, argument, server, rounds):
    call(argument)  # Connects, and compiles the templates.
    times = []
    cpu = -cpu_seconds(server) - time.process_time()
    for _ in range(rounds):
        started = time.perf_counter()
        call(argument)
        times.append((time.perf_counter() - started) * 1000)
    cpu += time.process_time() + cpu_seconds(server)
    return Timing(statistics.median(times), max(times), cpu * 1000 / rounds)


def measure(server, broker, size, rounds):
    with Lab(broker.url, broker.url, failwell_backend=server.url) as lab:
        fill(lab, server.url, size)
        return {name: time_one(*one, server, rounds) for name, one in subjects(lab.app).items()}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.listings", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000, help="the journal's size")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--store", choices=("redis", "postgres"), action="append")
    parser.add_argument("--smoke", action="store_true", help="a tiny size; no target")
    options = parser.parse_args(argv)
    if options.smoke:
        options.runs, options.rounds = 300, 1
    if options.runs < 100 or options.rounds < 1:
        parser.error("--runs must be at least 100, and --rounds at least 1")
    return options


def main(argv=None):
    """Returns 1 if any median misses the target."""
    options = parse(argv)
    forget_celery_environment()
    found = {}
    for store in options.store or ("redis", "postgres"):
        with Redis() as broker, (Redis if store == "redis" else Postgres)() as server:
            found[store] = measure(server, broker, options.runs, options.rounds)
    print(f"{options.runs:,} unsuccessful runs, {options.rounds} rounds; ms: median, worst, CPU")
    print(f"{'':46}" + "".join(f"{store:>21}" for store in found))
    for name in next(iter(found.values())):
        cells = ["{:9.0f}{:6.0f}{:6.0f}".format(*timings[name]) for timings in found.values()]
        print(f"{name:46}" + "".join(cells))
    slowest = max(
        one.median for each in found.values() for name, one in each.items() if name != WHOLE_SEARCH
    )
    print(f"The slowest median is {slowest:.0f} ms; the target is under {TARGET_MS} ms.")
    return int(slowest >= TARGET_MS and not options.smoke)


if __name__ == "__main__":
    sys.exit(main())
