"""The diary, arranged for the checker: by workflow, by process, and the faults."""

import math
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field

from chaos.flows import Flow

#: The pauses after which a worker may be given up. The second is a ``mid-pause`` in which the
#: journal dropped its connections.
FATAL_PAUSES = ("long-pause", "disconnected-pause")
PAUSES = ("short-pause", "mid-pause", *FATAL_PAUSES)
#: The faults that end a worker, whose host then gets another.
ENDS = ("kill-worker", "cold-stop", "hung-stop", "own-exit", "warm-stop")
#: The faults after which a worker's steps may rightly be declared lost.
FATAL = ("kill-worker", "kill-child", "cold-stop", "hung-stop", "own-exit", *FATAL_PAUSES)
#: The faults that take away the journal, and those of them that drop its connections.
DISCONNECTS = ("restart-journal", "cut", "drop-replies")
OUTAGES = (*DISCONNECTS, "freeze")
#: The faults after which the broker may deliver a message again.
REDELIVERING = ("restart-broker", "kill-child", *ENDS, *PAUSES)

# The rest are in seconds.
#: From a body's end until its process has passed the work on and told the journal.
PASSING_ON = 1
#: From an outage's end until a worker uses the journal again. It tries every second.
RECOVERY = 1.5
#: From an outage's end until a worker has replayed what it put by.
REPLAY = RECOVERY + 1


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
    def __init__(self, flows, entries, options):
        self.plain, self.on_redis = options.plain, options.setup == "redis"
        self.lease, self.visibility_timeout = options.lease, options.visibility_timeout
        #: The faults that take away the result backend; and either that or the broker.
        self.results_away = OUTAGES if options.shared else ("restart-journal",)
        self.away = ("restart-broker", *self.results_away)
        self.passes = {flow.number: [Pass(flow)] for flow in flows}
        self.entries = sorted(entries, key=lambda entry: entry["at"])
        self.faults = [entry for entry in self.entries if entry["event"] == "fault"]
        self.faults = sorted(map(self._as_felt, self.faults), key=lambda fault: fault["since"])
        self._boots = [entry for entry in self.entries if entry["event"] == "ready"]
        self._tasks_begun = defaultdict(list)
        for entry in self.entries:
            if entry["event"] in ("start", "on_end"):
                self._tasks_begun[entry["worker"], entry["pid"]].append(entry["at"])
            if own := self.passes.get(entry.get("flow")):
                if entry["event"] == "resume":
                    own.append(Pass(own[-1].flow, own[-1]))
                own[-1].entries.append(entry)

    def _as_felt(self, fault):
        dropped = self.faults_between(fault["since"] - RECOVERY, fault["until"], DISCONNECTS)
        if fault["kind"] == "mid-pause" and dropped:
            return fault | {"kind": "disconnected-pause"}
        return fault

    def faults_between(self, since, until, kinds=None):
        return [
            fault
            for fault in self.faults
            if fault["since"] <= until and since <= fault["until"]
            if kinds is None or fault["kind"] in kinds
        ]

    def pauses_before(self, entry, kinds=FATAL_PAUSES):
        """The pauses from which the worker that wrote an entry had only just woken."""
        pauses = self.faults_between(entry["at"] - 1, entry["at"], kinds)
        return [pause for pause in pauses if pause["worker"] == entry.get("worker")]

    def outages_at(self, entry):
        """The outages for which the worker that wrote an entry was without the journal then."""
        # A worker that was paused in an outage learns of its end only after it wakes.
        moments = [entry["at"], *(pause["since"] for pause in self.pauses_before(entry, PAUSES))]
        return [one for at in moments for one in self.faults_between(at - RECOVERY, at, OUTAGES)]

    def unrecorded_until(self, entry):
        """When the journal must have heard of an entry, if an outage held that up. Otherwise 0."""
        soon = self.faults_between(entry["at"], entry["at"] + PASSING_ON, OUTAGES)
        if not (outages := self.outages_at(entry) + (soon if entry["event"] != "start" else [])):
            return 0
        until = max(entry["at"], *(outage["until"] for outage in outages)) + REPLAY
        for fault in self.faults_between(entry["at"], math.inf, (*OUTAGES, *PAUSES, *ENDS)):
            own = "worker" not in fault or _host(fault) == _host(entry)
            if own and fault["since"] <= until:
                until = max(until, self._back_from(fault) + REPLAY)
        return until

    def _back_from(self, fault):
        """What a worker had put by is replayed by the next one on its host."""
        boots = (one["at"] for one in self._boots if _host(one) == _host(fault))
        later = (at for at in boots if at > fault["until"]) if fault["kind"] in ENDS else iter(())
        return next(later, fault["until"])

    def passed_on_by(self, end):
        """When the process that wrote an entry was done with it, given what held it up."""
        until = end["at"] + PASSING_ON
        for fault in self.faults_between(end["at"], math.inf, (*self.away, *PAUSES)):
            if fault["since"] <= until and fault.get("worker", end["worker"]) == end["worker"]:
                until = max(until, fault["until"] + RECOVERY + PASSING_ON)
        return until

    def cut_short(self, one, start):
        """Whether a fatal fault hit a step's process before it was done with the step."""
        end = one.end_of(start)
        return self.struck(start, self.passed_on_by(end) - start["at"] if end else math.inf)

    def shares_of_time(self):
        """Of the time under faults: when the journal was away, and when that excuses a step."""
        outages = self.faults_between(0, math.inf, OUTAGES)
        if not outages:
            return 0, 0
        whole = max(fault["until"] for fault in self.faults) + RECOVERY - self.entries[0]["at"]
        away = sum(outage["until"] - outage["since"] for outage in outages)
        return away / whole, (away + RECOVERY * len(outages)) / whole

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
            if fault["kind"] not in FATAL_PAUSES or entry["at"] < fault["since"] + within
        )


def _host(entry):
    return entry["worker"].partition(".")[0]
