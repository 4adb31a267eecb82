"""The outcome of a run, as counts and as the story of each violation."""

import hashlib
import subprocess
from collections import Counter, defaultdict
from datetime import datetime
from functools import cache
from pathlib import Path

from chaos.checker import RULES, check
from chaos.flows import POLL, UNDO
from chaos.history import OUTAGES
from chaos.limits import LIMITS, ceiling, limit_of

#: How many workflows' stories are printed. The file has them all.
SHOWN = 5
#: The share of workflows whose publishing may raise, in a run that still proves something.
MOST_REFUSED = 0.05

_HERE = Path(__file__).parent
#: The files that decide whether a diary passes.
_CHECKER = ("checker", "flows", "history", "limits", "options", "summary")


@cache
def checker_hash():
    """First asked for as a run starts, so a later edit of the files does not change it."""
    sources = b"".join((_HERE / f"{name}.py").read_bytes() for name in _CHECKER)
    return hashlib.sha256(sources).hexdigest()[:12]


def commit():
    """It ends in "-dirty" if a file has changed since."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=_HERE, text=True, stderr=subprocess.PIPE
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


class Summary:
    def __init__(self, history):
        self.history = history
        self.found = [(one, limit_of(history, one)) for one in check(history)]
        self.events = Counter(entry["event"] for entry in history.entries)
        self.accepted = [story for story in history.stories.values() if story.of("accepted")]
        #: For each rule that is broken and each limit that is met, the workflows' numbers.
        self.flows = defaultdict(set)
        for one, limit in self.found:
            self.flows[limit or one.rule].add(one.where.story.flow.number)
        #: What is wrong with the run as a whole.
        self.failures = list(self._failures())
        self.violations = [one for one, limit in self.found if limit is None] + self.failures

    def _failures(self):
        count = len(self.history.stories)
        for limit in LIMITS:
            if (met := len(self.flows[limit])) > (most := ceiling(limit, count)):
                yield f"{met} workflows met the limit {limit}, whose ceiling is {most}"
        if not self.events["finished"]:
            yield "the run was cut short"
        if len(self.accepted) < (1 - MOST_REFUSED) * count:
            yield f"only {len(self.accepted)} of {count} workflows were accepted"

    def _counts(self):
        history, events = self.history, self.events
        passes = [one for story in history.stories.values() for one in story.passes]
        runs = [run for one in passes for run in one.runs]
        claims = Counter(claim["state"] for one in passes for claim in one.cut_off.values())
        endings = Counter(story.passes[-1].look.get("state") for story in self.accepted)
        stalled = [story for story in self.accepted if story.of("resume-stalled")]
        waited = [s for s in self.accepted if any(one.countdown for one in s.flow.steps.values())]
        return {
            "workflows accepted": len(self.accepted),
            "workflows refused at publishing": len(history.stories) - len(self.accepted),
            **{f"workflows {state or 'unknown'} in the end": n for state, n in endings.items()},
            "workflows that stalled": len(stalled),
            "workflows with a countdown": len(waited),
            "workflows with a key": sum(s.flow.sent_by == "key" for s in self.accepted),
            "runs cancelled": sum(one.look.get("state") == "cancelled" for one in passes),
            "resumes and roll-backs": sum(bool(one.since) for one in passes),
            "of those, struck by a fault": sum(map(self._was_struck, passes)),
            "steps run": len(runs),
            "steps run without the journal": sum(run.unrecorded for run in runs),
            "steps declared lost": claims["lost"],
            "steps ended by a time limit": claims["failed"],
            "messages sent twice": events["copied"],
            "loop items done": events["item"],
            "undos run": sum(run.name.startswith(UNDO) for run in runs),
            "errbacks run": events["errback"],
            "on_end handlers run": sum(len(one.calls) for one in passes),
        }

    def _was_struck(self, one):
        if not one.since:
            return False
        met = self.history.faults_between(one.since, one.look.get("at", one.since), OUTAGES)
        return bool(met) or any(map(self.history.struck, one.spans))

    def as_dict(self):
        count = len(self.history.stories)
        return {
            "checker": checker_hash(),
            "counts": self._counts(),
            "faults": dict(sorted(Counter(one["kind"] for one in self.history.faults).items())),
            "violations": {rule: len(self.flows[rule]) for rule in RULES},
            "limits": {limit: len(self.flows[limit]) for limit in LIMITS},
            "ceilings": {limit: ceiling(limit, count) for limit in LIMITS},
            "failures": self.failures,
        }

    def table(self):
        about = self.as_dict()
        lines = [f"{count:>8,}  {name}" for name, count in about["counts"].items()]
        lines += ["Faults", *(f"{n:>8,}  {kind}" for kind, n in about["faults"].items())]
        lines += [
            "Workflows with",
            *(f"{n:>8,}  {RULES[r]}" for r, n in about["violations"].items()),
        ]
        lines += ["Workflows within a limit"]
        for limit, count in about["limits"].items():
            lines += [f"{count:>8,}  {limit}, of at most {about['ceilings'][limit]}"]
        lines += [f"! {failure}" for failure in self.failures]
        return "\n".join([*lines, f"Checked by {about['checker']}"])

    def stories(self, limited=False):
        """One for each workflow that has a violation, or else one that is within a limit."""
        notes = defaultdict(list)
        for one, limit in self.found:
            if bool(limit) == limited:
                note = f"! {one.rule}: {one.text}" + (f" (limit {limit})" if limit else "")
                notes[one.where.story].append(note)
        return [self._story(story, lines) for story, lines in notes.items()]

    def _story(self, story, notes):
        flow, polls = story.flow, [e for e in story.entries if e.get("step") == POLL]
        entries = [e for e in story.entries if e.get("step") != POLL] + polls[-8:]
        # The faults near any of its entries, but for those on other pool processes.
        processes, faults = {entry.get("pid") for entry in entries}, {}
        for entry in entries:
            for fault in self.history.faults_between(entry["at"] - 3, entry["at"] + 3):
                if "pid" not in fault or fault["pid"] in processes:
                    faults[id(fault)] = fault
        timeline = sorted([*entries, *faults.values()], key=lambda e: e.get("since", e["at"]))
        title = f"Workflow {flow.number} ({flow.kind}, by {flow.sent_by}): {shape(flow.tree)}"
        return "\n".join([title, *notes, *map(line, timeline)])


def shape(node):
    if isinstance(node, list):
        return f"{node[0]}({', '.join(map(shape, node[1:]))})"
    marks = [node.trait] * (node.trait != "plain") + ["late"] * node.acks_late
    marks += [f"in {node.countdown} s"] * bool(node.countdown) + ["undoable"] * bool(node.undo)
    return ":".join([node.name, *marks])


def _clock(seconds):
    """As in the workers' logs."""
    return datetime.fromtimestamp(seconds).astimezone().strftime("%H:%M:%S.%f")[:-3]


def line(entry):
    hidden = ("at", "event", "flow", "since", "report", "input", "bait")
    shown = {name: value for name, value in entry.items() if value and name not in hidden}
    if "until" in shown:
        shown["until"] = _clock(shown["until"])
    fields = " ".join(f"{name}={value}" for name, value in shown.items())
    line = f"  {_clock(entry.get('since', entry['at']))} {entry['event']:<8} {fields}"
    return "\n      ".join([line, *entry.get("report", ())])
