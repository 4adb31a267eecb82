"""The diary, arranged for the checker: by workflow, by process, and the faults."""

import math
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field

from chaos.flows import Flow

#: The faults after which a worker's steps may rightly be declared lost.
FATAL = ("kill-worker", "kill-child", "cold-stop", "hung-stop", "own-exit", "long-pause")
#: The faults that take away the journal.
OUTAGES = ("restart-journal", "cut", "freeze", "drop-replies")


@dataclass
class Pass:
    """One workflow's entries from its publishing or its resume up to the next resume."""

    flow: Flow
    earlier: "Pass | None" = None
    entries: list[dict] = field(default_factory=list)

    def of(self, event, step=None):
        return [
            entry
            for entry in self.entries
            if entry["event"] == event and step in (None, entry.get("step"))
        ]

    @property
    def look(self):
        """What a client was told in the end. Empty for a workflow that was not accepted."""
        return next(iter(self.of("look")), {})

    @property
    def lost(self):
        """The names of the steps that were declared lost, and the worker that each was on."""
        found = {}
        for claim in self.look.get("lost", ()):
            names = [name for name in self.flow.steps if self.flow.task_id(name) == claim["id"]]
            # A step that replaced itself shares its id with its heir.
            reached = [name for name in names if self.of("received", name)]
            found[(reached or names or [claim["id"]])[-1]] = claim["worker"]
        return found

    def sendings(self, step):
        """The harness sends a workflow's first steps, and workers send the others."""
        published = self.of("accepted") if step in self.flow.firsts else []
        return published + self.of("sent", step)

    def copies(self, start):
        """Every start of the same attempt, with this one."""
        starts = self.of("start", start["step"])
        return [other for other in starts if other["retries"] == start["retries"]]

    def end_of(self, start):
        """The entry with which this attempt's body ended, unless it was cut short."""
        ends = self.of("end", start["step"])
        return next((e for e in ends if e["pid"] == start["pid"] and e["at"] >= start["at"]), None)


class History:
    #: In seconds: a pooled connection that an outage broke is found out only at its next use.
    RECONNECT = 5

    def __init__(self, flows, entries, options):
        self.plain, self.on_redis = options.plain, options.setup == "redis"
        #: The faults that take away the broker or the result backend.
        self.away = ("restart-broker", *(OUTAGES if options.shared else ["restart-journal"]))
        self.passes = {flow.number: [Pass(flow)] for flow in flows}
        self.entries = sorted(entries, key=lambda entry: entry["at"])
        self.faults = [entry for entry in self.entries if entry["event"] == "fault"]
        self._tasks_begun = defaultdict(list)
        for entry in self.entries:
            if entry["event"] in ("start", "on_end"):
                self._tasks_begun[entry["worker"], entry["pid"]].append(entry["at"])
            if own := self.passes.get(entry.get("flow")):
                if entry["event"] == "resume":
                    own.append(Pass(own[-1].flow, own[-1]))
                own[-1].entries.append(entry)

    def faults_between(self, since, until, kinds=None):
        return [
            fault
            for fault in self.faults
            if fault["since"] <= until and since <= fault["until"]
            if kinds is None or fault["kind"] in kinds
        ]

    def pauses_before(self, entry):
        """The long pauses from which the worker that wrote an entry had only just woken."""
        pauses = self.faults_between(entry["at"] - 1, entry["at"], ["long-pause"])
        return [pause for pause in pauses if pause["worker"] == entry.get("worker")]

    def next_delivery(self, after):
        """When a message that was sent after this moment first reached a worker."""
        sent = set()
        for entry in self.entries[bisect(self.entries, after, key=lambda one: one["at"]) :]:
            if entry["event"] == "sent" and entry["since"] > after:
                sent.add((entry["flow"], entry["step"]))
            elif entry["event"] == "received" and (entry["flow"], entry["step"]) in sent:
                return entry["at"]
        return self.entries[-1]["at"]

    def struck(self, entry, within=math.inf):
        """Whether a fatal fault hit the process that wrote an entry before it began other work."""
        begun = self._tasks_begun[entry["worker"], entry["pid"]]
        moved_on = next((at for at in begun if at > entry["at"]), math.inf)
        moved_on = min(moved_on, entry["at"] + within)
        return any(
            fault["worker"] == entry["worker"] and fault.get("pid", entry["pid"]) == entry["pid"]
            for fault in self.faults_between(entry["at"], moved_on, FATAL)
            # An entry that was written on waking was not followed by that pause.
            if fault["kind"] != "long-pause" or entry["at"] < fault["since"] + within
        )
