"""What the process that publishes pays: for ``.delay()``, and for resuming many runs."""

import gc
import time
from statistics import median

import failwell
from benchmarks.figures import Figure
from benchmarks.rig import Side, alternate
from benchmarks.workloads import Workload, chain_of

#: Publishing and resuming take turns after this many runs, since a machine's speed drifts.
BATCH = 500


def delay(effort):
    """.delay() of a task and of a chain."""
    shapes = {"task": lambda side: side.task("noop"), "chain": chain_of("noop", "noop", "noop")}
    figures = []
    for name, make in shapes.items():
        work = Workload(make, 0, effort.size(500, 10))
        with Side(False, counted=True) as plain, Side(True, counted=True) as ours:
            trips = [_per_call(side, work, lambda side: side.trips) for side in (plain, ours)]
        with Side(False) as plain, Side(True) as ours:
            commands = [_per_call(side, work, _commands) - 1 for side in (plain, ours)]
            warm_up_and_rounds = effort.rounds(7) + 1
            taken = alternate((plain, ours), warm_up_and_rounds, lambda s, w=work: _time(s, w)[0])
        times = (1e6 * median(own[1:]) / work.count for own in taken)
        figures.append(Figure(f"round trips per {name}", "trips", *trips, ratio_at_most=1.0))
        figures.append(Figure(f"Redis commands per {name}", "commands", *commands))
        figures.append(Figure(f"time per {name}", "µs", *times))
    return figures


def _per_call(side, work, count):
    # A result that is collected unsubscribes at a moment of its own, so these are kept.
    results, counts = [], []
    for _ in range(work.count):
        before = count(side)
        results.append(work.make(side).delay())
        counts.append(count(side) - before)
    return median(counts)


def _commands(side):
    """Asking is a command too."""
    return side.app.backend.client.info("stats")["total_commands_processed"]


def _time(side, work):
    """The seconds that publishing took, and the workflows' ids."""
    workflows = [work.make(side) for _ in range(work.count)]
    gc.collect()
    started = time.perf_counter()
    ids = [workflow.delay().id for workflow in workflows]
    return time.perf_counter() - started, ids


def bulk_resume(effort):
    """Resuming 10,000 chains whose second step failed, against publishing as many."""
    work = Workload(chain_of("noop", "fragile", "noop"), 2, effort.size(10_000, 20))
    with Side(True) as side, Side(False) as plain, Side(True) as twin:
        _, ids = _time(side, work)
        side.start_worker().wait_for_steps(2 * work.count)
        side.settle()
        # No worker runs while the clock does, so that no time depends on a free core.
        side.worker.kill()
        side.set_mended(True)
        by_plain = published = resumed = 0.0
        for start in range(0, len(ids), BATCH):
            batch = ids[start : start + BATCH]
            by_plain += _time(plain, work._replace(count=len(batch)))[0]
            published += _time(twin, work._replace(count=len(batch)))[0]
            resumed += _time_resumes(side, batch)
        side.start_worker().wait_for_steps(2 * work.count)
    return [
        Figure(f"publishing {work.count:,} runs", "s", by_plain, published),
        Figure("resuming them", "s", None, resumed),
        Figure("resuming against publishing", "x", None, resumed / published, 3),
    ]


def _time_resumes(side, ids):
    gc.collect()
    started = time.perf_counter()
    for one in ids:
        failwell.resume(one, app=side.app)
    return time.perf_counter() - started
