"""``each`` over a million items, inside a task on a real worker."""

from statistics import median

from benchmarks.figures import Figure
from benchmarks.rig import PATIENCE, Side, alternate

STYLES = {"each": "without checkpoints", "checkpoint": "with checkpoints"}


def each(effort):
    """A million items: time per item beyond a bare loop's, linearity and added memory."""
    many = effort.size(1_000_000, 1000)
    cases = [(items, style) for items in (many // 10, many) for style in ("bare", *STYLES)]
    with Side(True) as side:
        # A new process for each loop, or an earlier peak of memory would hide a later one.
        side.start_worker("--max-tasks-per-child=1")
        taken = alternate(cases, effort.rounds(3), lambda case: _loop(side, *case))
    rounds = dict(zip(cases, taken, strict=True))

    def own_time(items, style):
        bare, ours = (median(one["seconds"] for one in rounds[items, s]) for s in ("bare", style))
        return 1e6 * (ours - bare) / items

    def memory(style):
        return max(one["memory"] for one in rounds[many, style]) / 1024**2

    figures = []
    for style, name in STYLES.items():
        growth = own_time(many, style) / own_time(many // 10, style)
        figures += [
            Figure(f"own time per item, {name}", "µs", None, own_time(many, style), 10),
            Figure(f"  {many:,} items against a tenth", "x", None, growth, 1.3),
            Figure("  added memory", "MB", memory("bare"), memory(style), 50),
        ]
    return figures


def _loop(side, items, style):
    found = side.task("loop", items, style).delay().get(PATIENCE)
    if found["seen"] != items:
        raise RuntimeError(f"The loop saw {found['seen']} of {items} items")
    return found
