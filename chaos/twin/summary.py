"""The outcome of a twin run, as counts and as the story of each violation."""

from collections import Counter

from chaos.summary import line
from chaos.twin.checker import RULES, check


class Summary:
    def __init__(self, entries):
        self.entries, self.violations = entries, check(entries)

    def _of(self, event):
        return [entry for entry in self.entries if entry["event"] == event]

    def as_dict(self):
        plans, starts = self._of("planned"), self._of("start")
        broken = Counter(rule for rule, _ in {(v.rule, v.flow or v.text) for v in self.violations})
        return {
            "counts": {
                "workflows": len(plans),
                "workflows from a sender without failwell": sum(p["plain_sender"] for p in plans),
                "workflows sent again": sum(plan["times"] > 1 for plan in plans),
                "steps run": len(starts),
                "steps run without failwell": sum(s["worker"].endswith("@plain") for s in starts),
            },
            "reports": dict(Counter(report["state"] for report in self._of("report"))),
            "faults": dict(sorted(Counter(fault["kind"] for fault in self._of("fault")).items())),
            "violations": {rule: broken[rule] for rule in RULES},
        }

    def table(self):
        lines = []
        for title, counts in self.as_dict().items():
            lines += [title.capitalize()] if counts else []
            lines += [f"{count:>8,}  {RULES.get(name, name)}" for name, count in counts.items()]
        return "\n".join(lines)

    def stories(self):
        notes = {}
        for one in self.violations:
            notes.setdefault(one.flow, []).append(f"! {one.rule}: {one.text}")
        return [self._story(number, lines) for number, lines in notes.items()]

    def _story(self, number, notes):
        if number is None:
            return "\n".join(notes)
        plan, *own = (entry for entry in self.entries if entry.get("flow") == number)
        last = max(entry["at"] for entry in own if entry["event"] in ("sending", "start", "done"))
        faults = [
            f for f in self._of("fault") if f["since"] < last + 1 and plan["at"] < f["until"] + 6
        ]
        timeline = sorted(own + faults, key=lambda entry: entry.get("since", entry["at"]))
        sender = ", sent without failwell" * plan["plain_sender"]
        return "\n".join(
            [f"Workflow {number}: {plan['shape']}{sender}", *notes, *map(line, timeline)]
        )
