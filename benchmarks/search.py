"""Times searches through a whole journal, for each kind of run that it may be full of.

A real worker ends one chain of three steps, and the database itself copies that run. The run that
is looked for is one more, so every search reads all the others in vain.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import redis
from celery import chain

import failwell
from benchmarks.listings import copy_in_postgres, copy_in_redis, time_one
from failwell.context import AppContext
from failwell.operate import browse
from support import Postgres, Redis, forget_celery_environment
from upgrade import release
from upgrade.rig import NEW, OLD, Rig

TARGET_MS, CALL_TARGET_MS = 2000, 50
#: The worker's version, and the fault of the chain's last step. The release's runs are not packed.
KINDS = {
    "succeeded": (NEW, None),
    "failed": (NEW, "raise"),
    "succeeded by 0.1.0": (OLD, None),
    "failed by 0.1.0": (OLD, "raise"),
}
#: The last is the worst case: every run has its letters and digits, though not as that word.
SEARCHES = ("Lovelace", "name=lovelace", "order-137")


def fill(rig, version, fault, size):
    """Returns the id of the run to find."""
    worker, runs = rig.worker(version, "celery"), []
    for order, name in (("order-1370", "babbage"), ("order-137", "Lovelace")):
        case = rig.case(order)
        case.break_down()
        chain(case.step(name), case.step("b"), case.step("X", fault=fault)).delay()
        runs.append(case.ended()["id"])
    worker.stop()
    context = AppContext.of(rig.app)
    if version == NEW:
        context.store.pack(0, 2)
    if rig.backend.startswith("redis"):
        copy_in_redis(rig.backend, {runs[0]: size - 2}, "shop")
    else:
        copy_in_postgres(rig.backend.removeprefix("db+"), {runs[0]: size - 2})
    assert sum(browse.totals(context).values()) == size
    return runs[1]


def measure(server, broker, released, kind, options):
    """Each search's timing; and on Redis the longest call, in milliseconds."""
    on_redis = isinstance(server, Redis)
    with Rig(released, broker.url, server.url if on_redis else f"db+{server.url}") as rig:
        wanted = fill(rig, *KINDS[kind], options.runs)

        def find(search):
            assert [run.id for run in failwell.runs(search=search, app=rig.app)] == [wanted]

        if client := on_redis and rig.enter_context(redis.Redis.from_url(server.url)):
            client.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
            client.slowlog_reset()
        timings = {search: time_one(find, search, server, options.rounds) for search in SEARCHES}
        calls = [one["duration"] for one in client.slowlog_get(100_000)] if client else []
        return timings, max(calls, default=0) / 1000


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000, help="the journal's size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--store", choices=("redis", "postgres"), action="append")
    parser.add_argument("--kind", choices=KINDS, action="append")
    parser.add_argument("--smoke", action="store_true", help="a tiny size, one kind; no target")
    options = parser.parse_args(argv)
    if options.smoke:
        options.runs, options.rounds, options.kind = 300, 1, ["failed"]
    if options.runs < 100 or options.rounds < 1:
        parser.error("--runs must be at least 100, and --rounds at least 1")
    return options


def main(argv=None):
    """Returns 1 if any median, or any Redis call, misses its target."""
    options, missed = parse(argv), False
    forget_celery_environment()
    print(f"{options.runs:,} runs, {options.rounds} rounds; ms: median, worst, CPU")
    print(f"{'':29}" + "".join(f"{search:>21}" for search in SEARCHES) + "  longest call")
    with tempfile.TemporaryDirectory() as folder, Redis() as broker:
        released = release.extract(Path(folder))
        for store in options.store or ("redis", "postgres"):
            for kind in options.kind or KINDS:
                with (Redis if store == "redis" else Postgres)() as server:
                    timings, call = measure(server, broker, released, kind, options)
                cells = "".join("{:9.0f}{:6.0f}{:6.0f}".format(*one) for one in timings.values())
                print(f"{store:9}{kind:20}{cells}" + f"{call:14.0f}" * bool(call), flush=True)
                slowest = max(one.median for one in timings.values())
                missed |= slowest >= TARGET_MS or call >= CALL_TARGET_MS
    print(f"The targets are {TARGET_MS} ms for a search, and {CALL_TARGET_MS} ms for a Redis call.")
    return int(missed and not options.smoke)


if __name__ == "__main__":
    sys.exit(main())
