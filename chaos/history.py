"""The diary, arranged for the checker: by workflow, by message in hand, and the faults."""

import math
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from chaos.flows import HANDLER, Flow

PAUSES = ("short-pause", "mid-pause", "long-pause")
#: The faults that end one pool process; and a worker, whose host then gets another.
CHILD_DEATHS = ("kill-child", "step-dies", "kill-between-writes")
DEATHS = ("kill-worker", "cold-stop", "hung-stop", "own-exit")
ENDS = (*DEATHS, "warm-stop")
#: The faults after which a step may rightly be declared lost.
FATAL = (*CHILD_DEATHS, *DEATHS, "long-pause")
#: The faults that take away the results and the journal; and those that take away the broker.
OUTAGES = ("restart-store", "freeze-store", "cut-store")
BROKER_FAULTS = ("restart-broker", "freeze-broker")
#: What an operator does about a run that has ended.
ACTS = ("resume", "roll-back")
#: The outcomes after which a workflow goes on with the step's value.
SUCCESSES = ("ok", "partial")


def _of(entries, event, step=None):
    return [e for e in entries if e["event"] == event and step in (None, e.get("step"))]


@dataclass(eq=False)
class Span:
    """One pool process with one message, from before its claim until after its close."""

    taken: dict
    start: dict | None = None
    end: dict | None = None
    done: dict | None = None
    #: What it wrote besides: items, errbacks, and that it put writes by.
    entries: list[dict] = field(default_factory=list)

    @property
    def name(self):
        return self.taken["step"]

    @property
    def since(self):
        return self.taken["at"]

    @property
    def until(self):
        return self.done["at"] if self.done else math.inf

    @property
    def outcome(self):
        return self.end and self.end["outcome"]

    @property
    def unrecorded(self):
        """Its worker wrote that it started without the journal."""
        return bool(self.start and self.start["unrecorded"])

    def of(self, event):
        return _of(self.entries, event)


@dataclass(eq=False)
class Pass:
    """A workflow from its publishing, or from an act on it after an ending, up to the next."""

    story: "Story"
    since: float = 0
    until: float = math.inf
    entries: list[dict] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)

    def of(self, event, step=None):
        return _of(self.entries, event, step)

    @property
    def look(self):
        """What a client was told in the end. Empty if nobody looked."""
        return next(reversed(self.of("look")), {})

    @property
    def has_ended(self):
        return self.look.get("state") not in (None, "running")

    @cached_property
    def runs(self):
        """The spans in which a step's body began."""
        return [span for span in self.spans if span.start and span.name != HANDLER]

    @cached_property
    def calls(self):
        """For each call of the handler that began here, the spans in which its body began."""
        return [spans for spans in self.story.calls if spans[0] in self.spans]

    @cached_property
    def cut_off(self):
        """By name, the steps that failwell has newly called lost, or over their time limit."""
        looks = self.story.of("look")
        old = [c for look in looks if look["at"] < self.since for c in look.get("cut_off", ())]
        claims = [c for look in self.of("look") for c in look.get("cut_off", ()) if c not in old]
        return {self.story.name_of(claim["id"], self.until): claim for claim in claims}


@dataclass(eq=False)
class Story:
    """All about one workflow."""

    flow: Flow
    entries: list[dict] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)

    def of(self, event, step=None):
        return _of(self.entries, event, step)

    def runs_of(self, name):
        return [span for span in self.spans if span.start and span.name == name]

    def succeeded(self, name, by=math.inf):
        return any(s.outcome in SUCCESSES and s.end["at"] <= by for s in self.runs_of(name))

    def name_of(self, task_id, by=math.inf):
        """A step that replaced itself shares its id with its heir."""
        met = [e for e in self.of("received") if e["id"] == task_id and e["at"] <= by]
        planned = (name for name in self.flow.steps if f"-{name}-" in task_id)
        return met[-1]["step"] if met else next(planned, task_id)

    def sendings(self, name):
        """The harness sends a workflow's first steps, and workers send the others."""
        return self.of("accepted")[:1] * (name in self.flow.firsts) + self.of("sent", name)

    @cached_property
    def calls(self):
        found = defaultdict(list)
        for span in self.runs_of(HANDLER):
            found[span.start["call"]].append(span)
        return list(found.values())

    def pass_of(self, span):
        return next(one for one in self.passes if span.since < one.until)

    def add(self, entry, span):
        self.passes = self.passes or [Pass(self)]
        last = self.passes[-1]
        if entry["event"] in ACTS and last.has_ended:
            last.until = entry["at"]
            self.passes.append(last := Pass(self, entry["at"]))
        self.entries.append(entry)
        # What a paused process writes on waking belongs to the pass in which it took its message.
        (self.pass_of(span) if span else last).entries.append(entry)
        if entry["event"] == "taken":
            self.spans.append(span)
            last.spans.append(span)


class History:
    def __init__(self, flows, entries, options):
        self.options, self.lease = options, options.lease
        self.stories = {flow.number: Story(flow) for flow in flows}
        self.entries = sorted(entries, key=lambda entry: entry["at"])
        self.faults = sorted(_of(self.entries, "fault"), key=lambda fault: fault["since"])
        self._boots = _of(self.entries, "ready")
        self._spans, in_hand, flow_of = {}, {}, {}
        for entry in self.entries:
            event, process = entry["event"], (entry.get("worker"), entry.get("pid"))
            if event == "taken":
                in_hand[process] = Span(entry)
            if event in ("received", "taken"):
                flow_of[entry["id"]] = entry["flow"]
            story = self.stories.get(entry.get("flow", flow_of.get(entry.get("id"))))
            span = in_hand.pop(process, None) if event == "done" else in_hand.get(process)
            if story is None:
                continue
            if span and span.taken["flow"] != story.flow.number:
                span = None
            if span and event in ("start", "end", "done"):
                setattr(span, event, entry)
            elif span:
                span.entries.append(entry)
            self._spans[id(entry)] = span
            story.add(entry, span)

    def span_of(self, entry):
        """``None`` for what a worker's main process wrote."""
        return self._spans[id(entry)]

    def faults_between(self, since, until, kinds=None):
        return [
            fault
            for fault in self.faults
            if fault["since"] <= until and since <= fault["until"]
            if kinds is None or fault["kind"] in kinds
        ]

    def faults_on(self, entry, since, until, kinds=FATAL):
        """Those that hit the process that wrote an entry."""
        return [
            fault
            for fault in self.faults_between(since, until, kinds)
            if fault["worker"] == entry["worker"] and fault.get("pid", entry["pid"]) == entry["pid"]
        ]

    def struck(self, span):
        """Whether a fatal fault or a hard time limit hit its process with the message in hand."""
        step = self.stories[span.taken["flow"]].flow.steps.get(span.name)
        if span.done is None and step and step.trait == "hard-limit":
            return True
        # A signal takes a moment to arrive.
        return bool(self.faults_on(span.taken, span.since - (0 if span.done else 1), span.until))

    def spooled_until(self, entry):
        """When the journal must have what a worker put by: a lease after both are back."""
        until = entry["at"] + self.lease
        for fault in self.faults_between(entry["at"], math.inf, (*OUTAGES, *PAUSES, *ENDS)):
            own = "worker" not in fault or _host(fault) == _host(entry)
            if own and fault["since"] <= until:
                until = max(until, self._back_from(fault) + self.lease)
        return until

    def _back_from(self, fault):
        """What a worker had put by is replayed by the next one on its host."""
        boots = (one["at"] for one in self._boots if _host(one) == _host(fault))
        later = (at for at in boots if at > fault["until"]) if fault["kind"] in ENDS else iter(())
        return next(later, fault["until"])

    def next_delivery(self, after):
        """When a message that was sent after this moment first reached a worker."""
        sent = set()
        for entry in self.entries[bisect(self.entries, after, key=lambda one: one["at"]) :]:
            if entry["event"] == "sent" and entry["since"] > after:
                sent.add(entry["id"])
            elif entry["event"] == "received" and entry["id"] in sent:
                return entry["at"]
        return self.entries[-1]["at"]


def _host(entry):
    return entry["worker"].partition(".")[0]
