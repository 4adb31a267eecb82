"""The outcome of a run, as counts and as the story of each violation."""

from collections import Counter
from datetime import datetime

from chaos.checker import RULES, check
from chaos.limits import limit_of

#: How many workflows' stories are printed. The file has them all.
SHOWN = 5


class Summary:
    def __init__(self, history):
        self.history = history
        self.found = [(one, limit_of(history, one)) for one in check(history)]
        self.violations = [one for one, limit in self.found if limit is None]

    def as_dict(self):
        events = Counter(entry["event"] for entry in self.history.entries)
        passes = [one for own in self.history.passes.values() for one in own]
        broken = Counter(one.rule for one in self.violations)
        limited = Counter((limit, one.rule) for one, limit in self.found if limit)
        limits = {limit: {} for limit, _ in limited}
        for (limit, rule), count in limited.items():
            limits[limit][rule] = count
        rules = [r for r in RULES if not (self.history.plain and r.startswith(("on-end", "lost")))]
        away, excusable = self.history.shares_of_time()
        return {
            "journal": {"away": round(away, 3), "excusable": round(excusable, 3)},
            "counts": {
                "workflows accepted": events["accepted"],
                "workflows refused at publishing": events["refused"],
                "workflows resumed": events["resume"],
                "steps run": events["start"],
                "steps declared lost": sum(len(one.lost) for one in passes),
                "errbacks run": events["errback"],
                "on_end handlers run": events["on_end"],
            },
            "faults": dict(sorted(Counter(one["kind"] for one in self.history.faults).items())),
            "violations": {rule: broken[rule] for rule in rules},
            "limits": limits,
        }

    def table(self):
        about = self.as_dict()
        lines = [f"{count:>8,}  {name}" for name, count in about["counts"].items()]
        lines += ["Faults", *(f"{n:>8,}  {kind}" for kind, n in about["faults"].items())]
        shares = "The journal was away {away:.0%} of the time; {excusable:.0%} is excusable"
        lines += [shares.format(**about["journal"])]
        lines += ["Violations", *(f"{n:>8,}  {RULES[r]}" for r, n in about["violations"].items())]
        for limit, rules in about["limits"].items():
            lines += [f"Within the limit {limit}"]
            lines += [f"{count:>8,}  {RULES[rule]}" for rule, count in rules.items()]
        return "\n".join(lines)

    def stories(self, limited=False):
        """One for each workflow that has a violation, or else one that is within a limit."""
        by_flow = {}
        for one, limit in self.found:
            if bool(limit) == limited:
                note = f"{one.rule}: {one.text}" + (f" (limit {limit})" if limit else "")
                by_flow.setdefault(one.where.flow.number, []).append(note)
        return [self._story(number, notes) for number, notes in by_flow.items()]

    def _story(self, number, notes):
        history, passes = self.history, self.history.passes[number]
        entries = [entry for one in passes for entry in one.entries]
        # Faults long after its last sign of life explain nothing.
        first = passes[0].entries
        busy = [entry["at"] for entry in first if "worker" in entry or "since" in entry]
        faults = history.faults_between(min(busy) - 6, max(busy) + 6)
        timeline = sorted(entries + faults, key=lambda entry: entry.get("since", entry["at"]))
        lines = [f"Workflow {number}: {shape(passes[0].flow.tree)}", *(f"! {n}" for n in notes)]
        return "\n".join([*lines, *map(line, timeline)])


def shape(node):
    if isinstance(node, list):
        return f"{node[0]}({', '.join(map(shape, node[1:]))})"
    return ":".join(
        [node.name, *[node.trait] * (node.trait != "plain"), *["late"] * node.acks_late]
    )


def _clock(seconds):
    """As in the workers' logs."""
    return datetime.fromtimestamp(seconds).astimezone().strftime("%H:%M:%S.%f")[:-3]


def line(entry):
    hidden = ("at", "event", "flow", "since", "report", "input", "bait")
    shown = {name: value for name, value in entry.items() if value and name not in hidden}
    if "until" in shown:
        shown["until"] = _clock(shown["until"])
    fields = " ".join(f"{name}={value}" for name, value in shown.items())
    line = f"  {_clock(entry.get('since', entry['at']))} {entry['event']:<9}{fields}"
    return "\n      ".join([line, *entry.get("report", ())])
