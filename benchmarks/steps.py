"""The cost of a step, in chains and chords, and of a stop."""

import time
from contextlib import contextmanager
from statistics import median

from benchmarks.figures import Figure
from benchmarks.rig import Side, alternate
from benchmarks.workloads import Workload, chain_of, noop_chain, noop_chord


def chain(effort):
    """No-op steps in three-step chains, on Redis."""
    return _compare(noop_chain(3, effort.size(400, 10)), effort.rounds(11), 1.0)


def chord(effort):
    """No-op steps in a chord of 1,000, on Redis."""
    return _compare(noop_chord(effort.size(1000, 20)), effort.rounds(7), 1.0)


def slow_chain(effort):
    """Steps that sleep for 60 ms, in three-step chains."""
    work = Workload(chain_of("nap", "nap", "nap"), 3, effort.size(15, 2))
    return _compare(work, effort.rounds(7), 1.05)


def lone_task(effort):
    """No-op tasks with nothing after them."""
    work = Workload(lambda side: side.task("noop"), 1, effort.size(1000, 20))
    return _compare(work, effort.rounds(7), 1.05)


def watched_chain(effort):
    """Three-step chains, with a router and a before_task_publish receiver."""
    return _compare(noop_chain(3, effort.size(400, 10)), effort.rounds(7), 1.15, watched=True)


def chain_postgres(effort):
    """Three-step chains, with results and journal in PostgreSQL."""
    return _compare(noop_chain(3, effort.size(150, 5)), effort.rounds(7), 1.2, results="postgres")


def chord_postgres(effort):
    """A chord of 1,000, with results and journal in PostgreSQL."""
    return _compare(noop_chord(effort.size(1000, 10)), effort.rounds(3), 1.2, results="postgres")


def stop(effort):
    """The second of three steps stops, where plain Celery's raises an exception."""
    work = Workload(chain_of("noop", "leave", "noop"), 2, effort.size(400, 10))
    return _compare(work, effort.rounds(5), 0.7, per="chain")


def long_chain(effort):
    """A chain of 300 steps against chains of three."""
    length = effort.size(300, 12)
    works = noop_chain(3, length // 3 * 2), noop_chain(length, 1)
    with _warm_sides(works[1]) as sides:
        taken = alternate(sides, effort.rounds(9), lambda side: [one.run(side) for one in works])
    figures = []
    for index, work in enumerate(works):
        cpu = [median(costs[index].cpu for costs in own) for own in taken]
        per_step = (1000 * one / (work.steps * work.count) for one in cpu)
        figures.append(Figure(f"CPU per step, {work.steps} steps", "ms", *per_step))
    figures[1].ratio_at_most = figures[0].ratio
    return figures


@contextmanager
def _warm_sides(warm_up, processes=2, **kind):
    """The warm-up also fills the journal to its cap, so each later run pushes an old one out."""
    with Side(False, **kind) as plain, Side(True, keep=warm_up.count, **kind) as ours:
        for side in (plain, ours):
            warm_up.run(side.start_worker(processes=processes))
        yield plain, ours


def _compare(work, rounds, limit, per="step", **kind):
    few = work._replace(count=max(1, work.count // 5))
    with _warm_sides(few, processes=1, **kind) as sides:
        alone = alternate(sides, rounds, work.run)
    with _warm_sides(few, **kind) as sides:
        costs = alternate(sides, rounds, work.run)
        if work.count == 1:
            latencies = [[cost.wall for cost in own] for own in costs]
        else:
            latencies = alternate(sides, min(few.count, 20), lambda side: _latency(side, work))
    units = work.count * (work.steps if per == "step" else 1)

    def each(part, taken=costs):
        return [1000 * median(getattr(cost, part) for cost in own) / units for own in taken]

    trips = [one * work.count / few.count / units for one in _trips(few, **kind)]
    return [
        Figure(f"CPU per {per}, two pool processes", "ms", *each("cpu"), ratio_at_most=limit),
        Figure("  of the worker", "ms", *each("worker")),
        Figure("  of the servers", "ms", *each("servers")),
        Figure(f"CPU per {per}, one pool process", "ms", *each("cpu", alone), ratio_at_most=limit),
        Figure(f"publisher's CPU per {per}", "ms", *each("publisher")),
        Figure(f"round trips per {per}, with publishing", "trips", *trips),
        Figure("throughput", f"{per}s/s", *(1000 / wall for wall in each("wall"))),
        Figure("latency of one workflow", "ms", *(1000 * median(own) for own in latencies)),
    ]


def _latency(side, work):
    """From publishing to the last step, on an idle worker."""
    workflow, started = work.make(side), time.perf_counter()
    workflow.delay()
    side.wait_for_steps(work.steps, pause=0.0002)
    return time.perf_counter() - started


def _trips(work, **kind):
    """Counted on workers of their own, since the counting proxy would distort the times."""
    counts = []
    for install in (False, True):
        with Side(install, counted=True, **kind) as side:
            noop_chain(3, 4).run(side.start_worker())
            before = side.trips
            work.publish(side)
            side.wait_for_steps(work.steps * work.count)
            side.settle()
            counts.append(side.trips - before)
    return counts
