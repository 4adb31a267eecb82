"""``each`` over a million items, inside a task on a real worker."""

from statistics import median

from benchmarks.figures import Figure
from benchmarks.rig import PATIENCE, Side, alternate

STYLES = {"each": "without checkpoints", "checkpoint": "with checkpoints"}
MB = 1024**2


def each(effort):
    """A million items: time per item beyond a bare loop's, linearity and added memory."""
    many = effort.size(1_000_000, 1000)
    figures = []
    for style, name in STYLES.items():
        # A new process for each style, or an earlier peak of memory would hide a later one.
        with Side(True) as side:
            side.start_worker("--concurrency=1")
            memory = [_loop(side, many, one)["memory"] / MB for one in ("bare", style)]
            few, full = (_own_time(side, n, style, effort.rounds(3)) for n in (many // 10, many))
        figures += [
            Figure(f"own time per item, {name}", "µs", None, full, 10),
            Figure(f"  {many:,} items against a tenth", "x", None, full / few, 1.3),
            Figure("  added memory on a first pass", "MB", *memory, 50),
        ]
    return figures


def _own_time(side, items, style, rounds):
    taken = alternate(("bare", style), rounds, lambda one: _loop(side, items, one)["seconds"])
    bare, ours = map(median, taken)
    return 1e6 * (ours - bare) / items


def _loop(side, items, style):
    found = side.task("loop", items, style).delay().get(PATIENCE)
    if found["seen"] != items:
        raise RuntimeError(f"The loop saw {found['seen']} of {items} items")
    return found
