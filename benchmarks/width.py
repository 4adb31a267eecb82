"""Whether a chord's cost grows faster than its number of members."""

import gc
import time
from statistics import median

import failwell
from benchmarks.figures import Figure
from benchmarks.rig import Side, alternate
from benchmarks.workloads import failing_chord, noop_chord


def wide_chord(effort):
    """A chord of 10,000 against one of 1,000: running, failing, report and resume."""
    narrow = effort.size(1000, 10)
    wide = narrow * (2 if effort.smoke else 10)
    with Side(False) as plain, Side(True) as ours:
        sides = [side.start_worker() for side in (plain, ours)]
        alternate(sides, 1, lambda side: _costs(side, 10))
        # The narrow chord is quick, and so noisier.
        small = alternate(sides, effort.rounds(3), lambda side: _costs(side, narrow))
        large = alternate(sides, effort.rounds(1), lambda side: _costs(side, wide))
        reports = _reports(ours, (narrow, wide), effort.rounds(9))
    few, many = ([_medians(own) for own in taken] for taken in (small, large))
    few[1]["report"], many[1]["report"] = reports
    figures = []
    for work in ("running", "failing", "report", "resume"):
        less, more = ([own.get(work) for own in sides] for sides in (few, many))
        growth = [one and other / one for one, other in zip(less, more, strict=True)]
        figures += [
            Figure(f"{work}, CPU per member of {narrow:,}", "ms", *less),
            Figure(f"{work}, CPU per member of {wide:,}", "ms", *more),
            Figure(f"{work}, wide against narrow", "x", *growth, at_most=1.3),
        ]
    return figures


def _medians(rounds):
    return {work: median(costs[work] for costs in rounds) for work in rounds[0]}


def _costs(side, members):
    """In milliseconds per member, for the caller, the worker and Redis together."""
    failing, sent = failing_chord(members), []
    side.set_mended(False)
    costs = {
        "running": noop_chord(members).run(side),
        "failing": side.measure(lambda: sent.append(failing.make(side).delay().id), members),
    }
    seconds = {work: cost.cpu + cost.publisher for work, cost in costs.items()}
    if side.install:
        side.set_mended(True)
        cost = side.measure(lambda: failwell.resume(sent[0], app=side.app), members // 10 + 1)
        seconds["resume"] = cost.cpu + cost.publisher
    return {work: 1000 * value / members for work, value in seconds.items()}


def _reports(side, widths, rounds):
    """In milliseconds per member. Reports are quick, so those on both widths can take turns."""
    side.set_mended(False)
    runs = [(failing_chord(members).make(side).delay().id, members) for members in widths]
    side.wait_for_steps(sum(widths))
    side.settle()
    return [median(own) for own in alternate(runs, rounds, lambda run: _report(side, *run))]


def _report(side, run_id, members):
    gc.collect()  # Neither pays for the other's garbage.
    servers, own = side.servers_cpu(), time.process_time()
    run = failwell.report(run_id, app=side.app)
    seconds = time.process_time() - own + side.servers_cpu() - servers
    if run.counts.get("failed") != members // 10:
        raise RuntimeError(f"The report is not of the chord that failed:\n{run}")
    return 1000 * seconds / members
