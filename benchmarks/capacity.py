"""How many failed runs a Redis holds, by its own count of its memory.

A worker would take long over 100,000 failures. So it runs the first thousand, and the
rest are copies of those with ids of their own, which are written and pruned like any other.
"""

import re
import uuid
from functools import cache

import redis

import failwell
from benchmarks.figures import Figure
from benchmarks.rig import Side
from failwell.context import AppContext
from failwell.core.ticket import fresh
from failwell.engine.resume import choice
from failwell.retention import pruner
from failwell.store.interface import SAVED, STATE, TASK, Change, Claim
from support import wait_for

MB = 1024**2
#: Runs that a worker fails; and copies that are written between two prunings.
REAL, WAVE = 1000, 500
#: Of the runs that a resume is planned for, so many are also resumed.
RESUMED = 200
#: How far the journal's estimate may be below Redis's count.
MARGIN = 1.03
_ID = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def capacity(effort):
    """Failed runs in Redis with default settings: 100,000 chains, and 10,000 lone tasks."""
    real = effort.size(REAL, 10)
    lone = _outage(_lone, real, effort.size(10_000, 20))
    chains = _outage(_chain, real, effort.size(100_000, 20))
    small = _outage(_lone, real // 10, effort.size(5000, 20), failwell_max_bytes="10MB")
    figures = []
    for name, found, target in (("lone tasks", lone, 2500), ("chains", chains, 4000)):
        figures += [
            Figure(f"failed {name}", "runs", None, found["runs"]),
            Figure("  that cannot be resumed", "runs", None, found["runs"] - found["held"], 0),
            Figure(
                "  Redis's memory for each", "bytes", None, found["real"] / found["runs"], target
            ),
            Figure(
                "  the same before any was copied", "bytes", None, found["first"] / real, target
            ),
            Figure(
                "  all of it over the estimate", "x", None, found["real"] / found["guess"], MARGIN
            ),
        ]
    short = max(0, min(3000, small["runs"]) - small["held"])
    return [
        *figures,
        Figure("failed lone tasks that 10 MB holds", "runs", None, small["held"]),
        Figure("  short of 3,000", "runs", None, short, 0),
        Figure("  Redis's memory for them", "MB", None, small["real"] / MB, 10),
    ]


def _lone(side, number):
    return side.app.signature("shop.billing.tasks.charge_card", (number,), {"currency": "EUR"})


def _chain(side, number):
    charge = side.app.signature("shop.billing.tasks.charge_card", kwargs={"currency": "EUR"})
    reserve = side.task("shop.orders.tasks.reserve_stock", number)
    return reserve | charge | side.task("shop.orders.tasks.send_receipt")


def _outage(workflow, real, runs, **settings):
    """The journal has a Redis to itself, so all that this one gains is the journal's."""
    with Side(True, results="apart", settings=settings) as side:
        client = side.enter_context(redis.Redis.from_url(side.servers[1].url))
        side.start_worker("--loglevel=CRITICAL")
        steps = 1 if workflow is _lone else 2
        # Scripts, and each command's statistics, take memory when they are first used.
        _fail(side, workflow, range(5), steps)
        wait_for(lambda: _at_rest(side), what="the packing")
        side.store.trim(STATE + "failed", 0, None, 5)
        before, guess = _memory(client), side.store.usage().bytes
        _fail(side, workflow, range(real), steps)
        wait_for(lambda: _at_rest(side), what="the packing")
        found = {"runs": runs, "first": _memory(client) - before}
        _copy(side, runs - real)
        wait_for(lambda: _at_rest(side), what="the packing")
        found["real"] = _memory(client) - before
        found["guess"] = side.store.usage().bytes - guess
        return found | {"held": _resumable(side, steps)}


def _fail(side, workflow, numbers, steps):
    for number in numbers:
        workflow(side, number).delay()
    side.wait_for_steps(steps * len(numbers), pause=0.05)


def _copy(side, count):
    store, context = side.store, AppContext.of(side.app)
    causes = {cause.id: cause.info for cause in store.causes()}
    records = [store.load(head.id) for head in store.tagged([STATE + "failed"], limit=100)]
    originals = [(one, store.blobs(one.head.id, sorted(one.blobs))) for one in records]
    for number in range(count):
        _write_copy(store, *originals[number % len(originals)], causes)
        if number % WAVE == WAVE - 1 or number == count - 1:
            pruner.prune(context, store)


def _write_copy(store, record, blobs, causes):
    new_id = cache(lambda old: str(uuid.uuid4()))
    tokens = {name: fresh() for name in record.step_states}

    def renamed(text):
        for old, new in tokens.items():
            text = text.replace(old, new)
        return _ID.sub(lambda match: new_id(match[0]), text)

    run, fields = new_id(record.head.id), {renamed(k): renamed(v) for k, v in record.fields.items()}
    first = next(iter(tokens.values()))
    claim = Claim(run, first, 0, "copy.1", fields[f"a:{first}:0"], fields, task=record.head.task)
    claim.blobs = {renamed(name): renamed(blob.decode()).encode() for name, blob in blobs.items()}
    claim.ids = sorted({id for text in fields.values() for id in _ID.findall(text)})
    claim.tags = [tag for tag in record.tags if tag.startswith(TASK)]
    store.claim(claim)
    ending = Change(
        "failed", renamed(record.head.summary), finish_by=record.finish_by, causes=causes, due=-1
    )
    ending.step_states = {tokens[name]: token for name, token in record.step_states.items()}
    store.update(run, ending)


def _at_rest(side):
    return side.store.count([STATE + "running", SAVED]) == [[0], [0]]


def _memory(client):
    buffers = sum(int(one["tot-mem"]) for one in client.client_list())
    return client.info("memory")["used_memory"] - buffers


def _resumable(side, steps):
    """Plans the resume of every failed run, which reads its message, and carries out some."""
    context, runs = AppContext.of(side.app), []
    while page := side.store.tagged([STATE + "failed"], limit=2000, offset=len(runs)):
        runs += [head.id for head in page]
    for run in runs:
        choice.choose(context, side.store.load(run), choice.Options())
    trace = failwell.report(runs[-1], app=side.app).cause.error.traceback
    if (frames := trace.count('  File "')) < 15:
        raise RuntimeError(f"the traceback has only {frames} frames")
    side.set_mended(True)
    chosen = runs[:: -max(1, len(runs) // RESUMED)]
    for run in chosen:
        failwell.resume(run, app=side.app)
    side.wait_for_steps(steps * len(chosen))
    return len(runs)
