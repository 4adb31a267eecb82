"""The chaos checker on made-up diaries: it must see each broken promise, and excuse few."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

# The chaos package is not installed: it lives beside the tests.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from chaos.checker import RULES
from chaos.diary import Diary
from chaos.flows import ITEMS, KINDS, Flow, Step, compute, generate
from chaos.history import History
from chaos.limits import LIMITS, ceiling
from chaos.on_call import Case, Operator, _cut_off
from chaos.options import DOUBT, Options
from chaos.summary import Summary
from failwell.core.causes import Error
from failwell.core.report.run import AttemptReport
from failwell.core.report.run import Step as StepReport
from failwell.settings import LEASES_OF_DOUBT, Settings

A = compute("a", None)
CHORD = ["chord", Step("a"), Step("b"), Step("c")]
GROUP = ["group", Step("a"), Step("b")]
UNDOABLE = ["chain", Step("a", undo="plain"), Step("b", undo="plain"), Step("c")]
WITHOUT = "without-journal"


class Story:
    """Writes the diary of one workflow, a tenth of a second between entries."""

    def __init__(self, tree=None, number=0, sent_by="delay", **options):
        self.flow = Flow(number, tree or ["chain", Step("a"), Step("b")], sent_by=sent_by)
        self.options, self.entries, self.now = Options(**options), [], 100.0 + 1000 * number
        self.turn = 0
        self.add("accepted", since=self.now, holder=0)

    def add(self, event, **fields):
        self.now += 0.1
        self.entries.append({"at": self.now, "event": event, "flow": self.flow.number, **fields})
        return self

    def later(self, seconds=60):
        self.now += seconds
        return self

    def published(self):
        """Moves the workflow's publishing to now."""
        del self.entries[0]
        return self.add("accepted", since=self.now, holder=0)

    def by(self, event, worker="one", pid=1, **fields):
        return self.add(event, worker=worker, pid=pid, **fields)

    def id(self, name):
        return f"w{self.flow.number}-{name}-0"

    def message(self, event, name, **fields):
        return self.by(event, **{"step": name, "id": self.id(name), "since": self.now} | fields)

    def start(self, name, pid=1, id=None, **fields):
        for event in ("received", "taken"):
            self.message(event, name, pid=pid, id=id or self.id(name))
        undone = name.startswith("undo-") and self.flow.result_of(name[-1])
        usual = {"input": undone or self.flow.inputs.get(name), "retries": 0, "unrecorded": False}
        return self.by("start", step=name, pid=pid, **usual | fields)

    def end(self, name, outcome="ok", pid=1):
        return self.by("end", step=name, outcome=outcome, pid=pid)

    def done(self, name, pid=1):
        return self.message("done", name, pid=pid)

    def ran(self, name, outcome="ok", pid=1, **fields):
        return self.start(name, pid, **fields).end(name, outcome, pid).done(name, pid)

    def items(self, numbers, pid=1, unrecorded=False):
        for number in numbers:
            self.by("item", step="a", item=number, pid=pid, unrecorded=unrecorded)
        return self

    def spooled(self, name):
        self.by("spooled", id=self.id(name))
        del self.entries[-1]["flow"]
        return self

    def errback(self, name="a", pid=0):
        return self.by("errback", id=self.id(name), error="ValueError()", pid=pid)

    def on_end(self, state, call=None, **fields):
        self.start("on_end", 9, state=state, call=call or self.turn, **fields)
        return self.done("on_end", 9)

    def fault(self, kind, lasts=0.05, **fields):
        self.add("fault", kind=kind, since=self.now + 0.05, until=self.now + 0.05 + lasts, **fields)
        del self.entries[-1]["flow"]
        return self

    def kill(self, worker="one"):
        return self.fault("kill-worker", worker=worker)

    def look(self, state, answer="FAILURE", lost=(), how="lost", **fields):
        claims = [{"id": self.id(name), "state": how, "attempt": self.turn} for name in lost]
        return self.add("look", state=state, answers=[answer], cut_off=claims, **fields)

    def has_value(self, state="succeeded"):
        return self.look(state, "SUCCESS", value=self.flow.value)

    def succeeds(self, state="succeeded"):
        return self.on_end(state).has_value(state)

    def fails(self, lost=(), **fields):
        return self.on_end("failed").look("failed", lost=lost, **fields)

    def act(self, what="resume"):
        self.turn += 1
        return self.add(what)

    def resumed(self, *names):
        self.act()
        for name in names:
            self.ran(name, pid=5)
        return self.succeeds()

    def rolled_back(self, *names):
        self.act("roll-back")
        for name in names:
            self.ran(f"undo-{name}")
        return self.on_end("rolled_back").look("rolled_back", undoing=True)

    def summary(self):
        return summary_of([self])

    def found(self):
        return {(one.rule, limit) for one, limit in self.summary().found}


def summary_of(stories, finished=True):
    entries = [entry for story in stories for entry in story.entries]
    entries += [{"at": 10**9, "event": "finished"}] * finished
    return Summary(History([story.flow for story in stories], entries, stories[0].options))


def broken(*rules):
    return {(rule, None) for rule in rules}


def test_a_seed_decides_the_workflows():
    assert generate(1, 50) == generate(1, 50) != generate(2, 50)
    assert generate(1, 50)[:20] == generate(1, 20)


def test_the_workflows_have_every_feature():
    flows = generate(1, 1000)
    steps = [step for flow in flows for step in flow.steps.values()]
    assert {flow.kind for flow in flows} == set(KINDS)
    assert {flow.sent_by for flow in flows} == {"delay", "start", "key"}
    assert {step.trait for step in steps} >= {one for _, own in KINDS.values() for one in own}
    assert max(step.countdown for step in steps) > Options().stalled_after


def test_a_run_is_on_default_settings():
    options = Options()
    assert options.settings == {}
    assert (options.lease, options.stalled_after) == (Settings.lease, Settings.stalled_after)
    assert DOUBT == LEASES_OF_DOUBT


def test_a_flow_knows_its_inputs_order_and_value():
    flow = Flow(0, ["chain", Step("a"), ["chord", Step("b"), Step("c", "allowed"), Step("d")]])
    result = compute("b", A)
    assert flow.inputs == {"a": None, "b": A, "c": A, "d": [result, "default"]}
    assert flow.steps["d"].after == ("b", "c")
    assert flow.value == compute("d", [result, "default"])


# The rules


def failed(tree=None):
    return Story(tree).ran("a", "fails")


def cancelled():
    return Story().ran("a").add("cancel").add("cancelled", answer=True)


def ends_cancelled(story):
    return story.on_end("cancelled").look("cancelled", "REVOKED")


def lost_and_cancelled(answer):
    story = Story().start("a").kill().add("cancel").add("cancelled", answer=answer)
    return story.fails(lost="a").resumed("a", "b")


def stalled(story, name="b"):
    return story.look("running", "PENDING", stalled=story.id(name)).add("resume-stalled")


def to_undo():
    return Story(UNDOABLE).ran("a").ran("b").ran("c", "fails").errback().fails()


def partial_loop():
    story = Story(Step("a", "loop-fails")).start("a").items([0, 1, 2, 3, 5])
    return story.end("a", "partial").done("a").succeeds("partial").act().start("a")


def killed_loop():
    story = Story(Step("a", "loop-dies")).start("a").items(range(5)).kill().errback()
    return story.fails(lost="a").act().start("a", pid=2)


def lost_redo(killed=True, lost="a"):
    story = partial_loop().items([4]).end("a")
    story = (story.kill() if killed else story).on_end("partial")
    story.look("partial", "SUCCESS", lost, value=A)
    return story.act().ran("a", pid=2).succeeds()


def timed_out(trait="hard-limit"):
    return Story(Step("a", trait)).start("a").later(1).errback().fails("a", how="failed")


def late_step():
    return Story(Step("a", acks_late=True))


def cancelled_and_resumed(story):
    return ends_cancelled(story.kill().add("cancel").add("cancelled", answer=True)).resumed("a")


KEPT = {
    "a healthy run": lambda: Story().ran("a").ran("b").succeeds(),
    "a failure": lambda: Story().ran("a").ran("b", "fails").errback().fails().resumed("b"),
    "a stop": lambda: (
        Story().ran("a", "stops").on_end("stopped").look("stopped", "REVOKED").resumed("a", "b")
    ),
    "a retry": lambda: Story(Step("a")).ran("a", "retries").ran("a", retries=1).succeeds(),
    "an allowed failure": lambda: (
        Story(Step("a", "allowed")).ran("a", "allowed").succeeds("partial")
    ),
    "a group's errbacks": lambda: (
        failed(GROUP).ran("b", "fails").errback("a").errback("b").fails().resumed("a", "b")
    ),
    "a kill after the body": lambda: (
        Story().start("a").end("a").kill().errback().fails(lost="a").resumed("a", "b")
    ),
    "a kill during a resume": lambda: (
        failed().errback().fails().act().start("a").kill().errback().fails("a").resumed("a", "b")
    ),
    "a paused worker that wakes after the resume": lambda: (
        (Story().start("a").fault("long-pause", worker="one").errback().fails(lost="a"))
        .resumed("a", "b")
        .end("a")
        .done("a")
    ),
    "acks_late after a kill": lambda: late_step().start("a").kill().ran("a", pid=2).succeeds(),
    "acks_late, killed and cancelled": lambda: cancelled_and_resumed(
        late_step().start("a").end("a")
    ),
    "acks_late while it runs": lambda: (
        late_step().start("a").fault("restart-broker").ran("a", pid=2).end("a").done("a").succeeds()
    ),
    "a lost message": lambda: (
        stalled(Story().ran("a").message("sent", "b").later(130)).ran("b").succeeds()
    ),
    "a stall that has just passed": lambda: (
        stalled(Story().ran("a").later(130).message("received", "b")).ran("b").succeeds()
    ),
    "a death that shows as a stall": lambda: (
        stalled(Story().ran("a").start("b").kill().later(130)).ran("b", pid=2).succeeds()
    ),
    "a cancel": lambda: ends_cancelled(cancelled()).resumed("b"),
    "a cancel during the last step": lambda: (
        Story(Step("a")).start("a").add("cancel").add("cancelled", answer=True).end("a").succeeds()
    ),
    "a loss after a cancel": lambda: lost_and_cancelled(answer=True),
    "a countdown": lambda: Story(Step("a", countdown=150)).later(150).ran("a").succeeds(),
    "a time limit": lambda: timed_out().resumed("a"),
    "a loop's failed item": lambda: partial_loop().items([4]).end("a").done("a").succeeds(),
    "a lost redo": lost_redo,
    "a look before the handler": lambda: Story(Step("a")).ran("a").has_value().on_end("succeeded"),
    "a killed loop": lambda: killed_loop().items([3, 4, 5], pid=2).end("a", pid=2).succeeds(),
    "a key": lambda: Story(Step("a")).add("accepted", since=100, holder=0).ran("a").succeeds(),
    "a roll-back": lambda: to_undo().rolled_back("b", "a"),
}

#: The rules that each diary breaks come first in its name.
BROKEN = {
    "unended: it hangs": lambda: Story().ran("a").look("running", "PENDING"),
    "unended: nobody looked": lambda: Story().ran("a").ran("b"),
    "unended: get() hangs": lambda: (
        failed().errback().on_end("failed").look("failed", "PENDING").resumed("a", "b")
    ),
    "unended: the resume is refused": lambda: (
        failed().errback().fails().act().add("denied", error="CannotResume()")
    ),
    "unended: a lost message is no stall": lambda: (
        Story().ran("a").message("sent", "b").kill("two").later(400).look("running", "PENDING")
    ),
    "unended: a stall is not resumed": lambda: stalled(Story().ran("a").later(130)),
    "unended: it is opened again": lambda: KEPT["a healthy run"]().add(
        "left", id="w0-a-0", state="running"
    ),
    "false-success: a wrong value": lambda: (
        Story().ran("a").ran("b").on_end("succeeded").look("succeeded", "SUCCESS", value=7)
    ),
    "false-success: a step never ran": lambda: Story().ran("a").succeeds(),
    "false-success: an early look": lambda: Story().ran("a").has_value().ran("b").succeeds(),
    "false-success late: an early handler": lambda: (
        Story().ran("a").on_end("succeeded").ran("b").has_value()
    ),
    "false-success state: an allowed failure in an outage": lambda: (
        Story(Step("a", "allowed")).ran("a", "allowed", unrecorded=True).succeeds()
    ),
    "false-success state: a loop's item is left": lambda: partial_loop().end("a").succeeds(),
    "errback-missing: none": lambda: failed().fails().resumed("a", "b"),
    "errback-missing: none in an outage": lambda: (
        (Story().start("a", unrecorded=True).end("a", "fails").spooled("a").kill())
        .fails(lost="a")
        .resumed("a", "b")
    ),
    "errback-missing: none after a resume": lambda: (
        failed().errback().fails().act().ran("a", "fails").fails().resumed("a", "b")
    ),
    "errback-missing: a cancel that came too late": lambda: lost_and_cancelled(answer=False),
    "errback-extra: two": lambda: failed().errback().errback().fails().resumed("a", "b"),
    "errback-extra: for a stop": lambda: (
        (Story().ran("a", "stops").errback().on_end("stopped"))
        .look("stopped", "REVOKED")
        .resumed("a", "b")
    ),
    "errback-extra: for a cancel": lambda: ends_cancelled(cancelled().errback()).resumed("b"),
    "errback-extra errback-missing: one member twice": lambda: (
        failed(GROUP).ran("b", "fails").errback("a").errback("a").fails().resumed("a", "b")
    ),
    "on-end-missing: none": lambda: Story().ran("a").ran("b").has_value(),
    "on-end-missing: its message is lost": lambda: (
        Story(Step("a")).ran("a").message("sent", "on_end").fault("restart-broker").has_value()
    ),
    "on-end-extra: two calls": lambda: Story(Step("a")).ran("a").on_end("succeeded", 7).succeeds(),
    "on-end-extra: one call twice": lambda: (
        Story(Step("a")).ran("a").on_end("succeeded").fault("restart-broker").succeeds()
    ),
    "state: the handler is told another": lambda: (
        Story().ran("a").ran("b").on_end("stopped").has_value()
    ),
    "state: cancelled by nobody": lambda: ends_cancelled(Story().ran("a")).resumed("b"),
    "state: a healthy run is rolled back": lambda: (
        (Story(UNDOABLE).ran("a").errback().ran("undo-a"))
        .on_end("rolled_back")
        .look("rolled_back", undoing=True)
    ),
    "repeat: after a kill": lambda: Story(Step("a")).start("a").kill().ran("a", pid=2).succeeds(),
    "repeat: by a resume": lambda: (
        Story().ran("a").ran("b", "fails").errback().fails().resumed("a", "b")
    ),
    "repeat: by a resume, of a step that had run without the journal": lambda: (
        Story().ran("a", unrecorded=True).ran("b", "fails").errback().fails().resumed("a", "b")
    ),
    "repeat: a retry twice": lambda: (
        Story(Step("a")).ran("a", "retries").ran("a", retries=1).ran("a", retries=1).succeeds()
    ),
    "repeat: in an outage that its worker did not note": lambda: (
        Story(Step("a")).ran("a").fault("freeze-store", lasts=5).ran("a").succeeds()
    ),
    "repeat: acks_late, when it had finished": lambda: (
        late_step().ran("a").kill().ran("a", pid=2).succeeds()
    ),
    "repeat: acks_late, closed and cancelled": lambda: cancelled_and_resumed(late_step().ran("a")),
    "repeat: acks_late, with no reason": lambda: (
        late_step().start("a").ran("a", pid=2).end("a").done("a").succeeds()
    ),
    "repeat: an undo": lambda: to_undo().rolled_back("b", "b", "a"),
    "order: a wrong input": lambda: Story().ran("a").ran("b", input=7).succeeds(),
    "order: after a failure": lambda: failed().errback().ran("b").fails().resumed("a"),
    "order: a paused worker goes on": lambda: (
        (Story().start("a").fault("long-pause", worker="one").errback().end("a").done("a"))
        .ran("b")
        .fails(lost="a")
        .resumed("a")
    ),
    "late: after a cancel": lambda: ends_cancelled(cancelled().ran("b")).resumed(),
    "late: after an undo": lambda: (
        (Story(UNDOABLE).ran("a").ran("b", "fails").errback().fails().act("roll-back"))
        .ran("undo-a")
        .start("b", pid=2)
        .end("b", "stops", pid=2)
        .on_end("rolled_back")
        .look("rolled_back", undoing=True)
    ),
    "lost-alive: no fault": lambda: Story().start("a").errback().fails("a").resumed("a", "b"),
    "lost-alive: a redo": lambda: lost_redo(killed=False),
    "repeat state: a redo that is not said to be lost": lambda: lost_redo(lost=()),
    "errback-missing state: a lost redo fails its run": lambda: (
        partial_loop().items([4]).kill().fails("a").resumed("a")
    ),
    "lost-alive: a time limit that it has not": lambda: timed_out("plain").resumed("a"),
    "stall: too soon": lambda: stalled(Story().ran("a").later(60)).ran("b").succeeds(),
    "stall: before its ETA": lambda: (
        stalled(Story(Step("a", countdown=150)).later(160), "a").ran("a").succeeds()
    ),
    "stall: on a healthy worker": lambda: (
        stalled(Story().ran("a").message("received", "b").later(130)).ran("b").succeeds()
    ),
    "eta: early": lambda: Story(Step("a", countdown=150)).later(140).ran("a").succeeds(),
    "time-limit: never ended": lambda: (
        Story(Step("a", "soft-limit")).ran("a", "unlimited").errback().fails().resumed("a")
    ),
    "item: by a resume": lambda: partial_loop().items([3, 4]).end("a").succeeds(),
    "item: that was put by in an outage": lambda: (
        (Story(Step("a", "loop-fails")).start("a").items(range(4), unrecorded=True))
        .end("a", "partial")
        .spooled("a")
        .done("a")
        .later(30)
        .succeeds("partial")
        .act()
        .start("a")
        .items(range(ITEMS))
        .end("a")
        .succeeds()
    ),
    "item: long before a kill": lambda: (
        killed_loop().items(range(ITEMS), pid=2).end("a", pid=2).succeeds()
    ),
    "key: two results": lambda: (
        Story(Step("a")).add("accepted", since=100, holder=1).ran("a").succeeds()
    ),
    "key: a refused start runs": lambda: Story(Step("a")).ran("a", id="w0-a-1").succeeds(),
    "undo: one is left": lambda: to_undo().rolled_back("b"),
    "undo: out of turn": lambda: to_undo().rolled_back("a", "b"),
    "undo: of a step that failed": lambda: (
        Story(UNDOABLE).ran("a").ran("b", "fails").errback().fails().rolled_back("b", "a")
    ),
    # An earlier checker let each of these through.
    "false-success state: a failed group, published 4 s after an outage": lambda: (
        (Story(GROUP).fault("cut-store").later(4).published().ran("a").ran("b", "fails"))
        .errback("b")
        .on_end("succeeded")
        .look("failed")
        .resumed("b")
    ),
    "repeat: an hour after it ran without the journal": lambda: (
        (Story(Step("a")).fault("cut-store").later(4).start("a", unrecorded=True).spooled("a"))
        .end("a")
        .done("a")
        .later(3600)
        .ran("a")
        .succeeds()
    ),
    "repeat: acks_late, five more times with no fault": lambda: (
        late_step().ran("a").ran("a").ran("a").ran("a").ran("a").ran("a").succeeds()
    ),
    "state: a healthy run fails 3 s after the broker is back": lambda: (
        Story(CHORD).fault("restart-broker").later(3).ran("a").ran("b").errback().fails()
    ).resumed("c"),
    "lost-alive: five minutes after it finished": lambda: (
        Story().ran("a").later(300).kill().errback().fails(lost="a").resumed("a", "b")
    ),
    "errback-missing: while another branch's message is lost": lambda: (
        stalled(Story(GROUP).kill("two").ran("a", "fails").later(130)).ran("b").fails().resumed("a")
    ),
    "unended: so too if that branch never goes on": lambda: (
        Story(GROUP).kill("two").ran("a", "fails").later(400).look("running", "PENDING")
    ),
}


def rules_of(name):
    return name.partition(":")[0].split()


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_promise_passes(name):
    story = KEPT[name]()
    assert story.found() == set()
    assert not story.summary().violations


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_promise_fails(name):
    story = BROKEN[name]()
    assert story.found() == broken(*rules_of(name))
    assert story.summary().violations


def test_every_rule_has_a_diary_that_breaks_it():
    assert {rule for name in BROKEN for rule in rules_of(name)} == set(RULES)


@pytest.mark.parametrize(
    ("fault", "victim", "explained"),
    [
        ("kill-worker", {"worker": "one"}, True),
        ("kill-child", {"worker": "one", "pid": 1}, True),
        ("long-pause", {"worker": "one"}, True),
        ("kill-worker", {"worker": "two"}, False),
        ("kill-child", {"worker": "one", "pid": 2}, False),
        ("short-pause", {"worker": "one"}, False),
        ("mid-pause", {"worker": "one"}, False),
        ("warm-stop", {"worker": "one"}, False),
        ("cut-store", {}, False),
    ],
)
def test_a_lost_step_needs_a_fault_on_its_own_process(fault, victim, explained):
    story = Story().start("a").fault(fault, **victim).errback().fails(lost="a").resumed("a", "b")
    assert story.found() == (set() if explained else broken("lost-alive"))


# The limits. With ``shown`` false, each diary lacks the one piece of evidence.


def repeated(shown, **about):
    story = Story(Step("a"), **about).ran("a").fault("freeze-store")
    return story.ran("a", unrecorded=shown).succeeds()


def repeated_before_replay(shown):
    story = Story(Step("a")).start("a").fault("cut-store").end("a")
    return (story.spooled("a") if shown else story).done("a").later(3).ran("a").succeeds()


def cancelled_unheard(shown):
    return ends_cancelled(cancelled().ran("b", unrecorded=shown)).resumed()


def lost_before_replay(shown):
    story = Story().start("a").end("a").spooled("a").done("a").later(0 if shown else 20)
    return story.fault("long-pause", worker="one").errback().fails(lost="a").resumed("a", "b")


def items_repeated(shown):
    return partial_loop().items(range(ITEMS), unrecorded=shown).end("a").succeeds()


def errback_killed(shown, **about):
    story = Story(**about).start("a").end("a", "fails").errback(pid=1)
    story = story if shown else story.done("a").later(2)
    return story.kill().later(20).errback().fails().resumed("a", "b")


def errback_killed_unheard(shown):
    story = Story().start("a").end("a", "fails").errback(pid=1)
    story = story if shown else story.by("heard")
    return story.kill().later(20).errback().fails().resumed("a", "b")


def errback_killed_first(shown):
    story = Story().start("a").end("a", "fails")
    story = (
        story.errback(pid=1).kill().errback()
        if shown
        else story.errback().later(5).errback(pid=1).kill()
    )
    return story.later(5).fails().resumed("a", "b")


def errback_in_a_shutdown(shown):
    story = failed().fault("hung-stop", lasts=30, worker="one").later(29.5 if shown else 5)
    return story.errback().later(60).errback(pid=7).fails().resumed("a", "b")


def woke(frozen_in_its_body, spooled=False):
    story = Story().start("a")
    story = story if frozen_in_its_body else story.end("a", "fails")
    story.fault("long-pause", lasts=210, worker="one").later(150)
    story.by("errback", "two", id=story.id("a")).later(60)
    story = (story.end("a", "fails") if frozen_in_its_body else story).errback(pid=1)
    return (story.spooled("a") if spooled else story).done("a").fails("a").resumed("a", "b")


def errback_frozen(shown):
    return woke(frozen_in_its_body=not shown)


def errback_woke_unheard(shown):
    return woke(frozen_in_its_body=True, spooled=shown)


def half_sent(shown):
    members = "bc" if shown else "b"
    story = Story(["chain", Step("a"), ["chord", *map(Step, members), Step("d")]])
    story.start("a").end("a").kill().ran("b", pid=2).errback().fails(lost="a")
    return story.resumed("a", *members[1:], "d")


def never_seen(shown, **about):
    story = Story(sent_by="delay" if shown else "key", **about)
    return story.kill("two").later(400).look(None, "PENDING")


def never_written(shown):
    story = Story(setup="rabbitmq").fault("mid-pause", lasts=60, worker="one").later(30)
    return story.fault("restart-broker" if shown else "freeze-broker").look(None, "PENDING")


def unjoined(shown, **about):
    story = Story(CHORD, **about).ran("a").start("b").end("b")
    story.fault("restart-store" if shown else "restart-broker").done("b")
    return story.errback().fails().resumed("c")


@pytest.mark.parametrize(
    ("diary", "rule", "limit"),
    [
        (repeated, "repeat", WITHOUT),
        (repeated_before_replay, "repeat", WITHOUT),
        (cancelled_unheard, "late", WITHOUT),
        (lost_before_replay, "lost-alive", WITHOUT),
        (items_repeated, "item", WITHOUT),
        (errback_killed, "errback-extra", "killed-half-way"),
        (errback_killed_unheard, "errback-extra", "killed-half-way"),
        (errback_killed_first, "errback-extra", "killed-half-way"),
        (errback_in_a_shutdown, "errback-extra", "killed-half-way"),
        (errback_frozen, "errback-extra", "killed-half-way"),
        (errback_woke_unheard, "errback-extra", WITHOUT),
        (half_sent, "order", "killed-half-way"),
        (never_seen, "unended", "first-message-lost"),
        (never_written, "unended", "first-message-lost"),
        (unjoined, "state", "join-in-outage"),
    ],
)
def test_a_limit_needs_its_evidence(diary, rule, limit):
    assert diary(shown=True).found() == {(rule, limit)}
    assert diary(shown=False).found() == broken(rule)


@pytest.mark.parametrize("noted", [True, False])
def test_a_resume_repeats_a_step_that_slipped_past_a_cancel(noted):
    story = ends_cancelled(cancelled().ran("b", unrecorded=noted)).later(200).resumed("b")
    assert story.found() == {(rule, WITHOUT if noted else None) for rule in ("late", "repeat")}


@pytest.mark.parametrize("noted", [True, False])
@pytest.mark.parametrize("spooled", [True, False])
def test_the_main_process_ends_a_copy_that_ran_without_the_journal(noted, spooled):
    story = Story(Step("a", "hard-limit")).start("a").later(1).errback()
    story.start("a", pid=2, unrecorded=noted).later(1).errback()
    if spooled:
        story.spooled("a").entries[-1]["pid"] = 0
    assert story.fails("a", how="failed").resumed("a").found() == {
        ("repeat", WITHOUT if noted else None),
        ("errback-extra", WITHOUT if noted and spooled else None),
    }


@pytest.mark.parametrize(
    ("noted", "outdated", "limit"),
    [(True, True, WITHOUT), (False, True, None), (True, False, None)],
)
def test_a_cancelled_message_runs_after_the_resume(noted, outdated, limit):
    story = ends_cancelled(cancelled()).act()
    resumed = story.now
    story.ran("b", unrecorded=noted, resumed=0 if outdated else resumed).later(60)
    assert story.ran("b", resumed=resumed).succeeds().found() == {("repeat", limit)}


def test_redis_is_blamed_only_for_a_message_that_was_being_popped():
    def found(story):
        return story.later(400).look(None, "PENDING").found()

    assert found(Story()) == broken("unended"), "no fault"
    assert found(Story().message("received", "a").kill()) == broken("unended")
    assert found(Story(setup="rabbitmq").kill()) == broken("unended")
    other = {"flow": 1, "step": "a", "id": "w1-a-0"}
    overtaken = Story().later(1).by("sent", since=101, **other).by("received", **other)
    assert found(overtaken.later(2).kill()) == broken("unended")


@pytest.mark.parametrize("limit", LIMITS)
def test_a_run_fails_beyond_a_limits_ceiling(limit):
    diaries = dict(zip(LIMITS, (repeated, errback_killed, never_seen, unjoined), strict=True))

    def failures(count):
        stories = [diaries[limit](True, number=number) for number in range(count)]
        stories += [Story(Step("a"), n).ran("a").succeeds() for n in range(count, 1000)]
        return summary_of(stories).violations

    most = ceiling(limit, 1000)
    assert 0 < most <= 5
    assert failures(most) == []
    [failure] = failures(most + 1)
    assert limit in failure


def test_a_run_that_did_less_than_it_set_out_to_fails():
    healthy, refused = KEPT["a healthy run"](), Story(number=1)
    assert summary_of([healthy], finished=False).violations == ["the run was cut short"]
    refused.entries[0]["event"] = "refused"
    assert summary_of([healthy, refused]).violations == ["only 1 of 2 workflows were accepted"]


# The operator, with made-up reports


def on_call(tmp_path):
    diary, meta = Diary(tmp_path), {"status": "SUCCESS", "result": A}
    app = SimpleNamespace(backend=SimpleNamespace(get_task_meta=lambda *_: meta))
    operator = Operator(SimpleNamespace(options=Options(), diary=diary, client=lambda: app), 315)
    operator.cases[0] = Case(Flow(0, Step("a")), edition=0, heard=0)

    def attend(state, *steps):
        about = {"id": "", "resumes": 0, "stalled": None, "history": [], "notes": []}
        operator.report = lambda case: state and SimpleNamespace(state=state, steps=steps, **about)
        operator.cases[0].due = 0
        operator.round()
        return [entry for entry in diary.read() if entry["event"] in ("look", "denied")]

    return operator, attend


def test_patience_with_an_unknown_run_starts_when_the_faults_are_over(tmp_path):
    operator, attend = on_call(tmp_path)
    assert attend(None) == []
    operator.calm_since = time.time() - 316
    assert [look["state"] for look in attend(None)] == [None]
    assert not operator.cases


@pytest.mark.parametrize(("state", "seen"), [("succeeded", "succeeded"), ("failed", None)])
def test_only_a_run_that_was_seen_to_succeed_may_be_gone(tmp_path, state, seen):
    operator, attend = on_call(tmp_path)
    attend(state)
    attend(None)
    assert operator.cases, "its handler is still due"
    operator.calm_since = 0
    assert [look["state"] for look in attend(None)] == [seen]
    assert not operator.cases


@pytest.mark.parametrize(("redo", "claims"), [("lost", ["lost"]), ("succeeded", [])])
def test_a_lost_redo_is_written_down_as_cut_off(tmp_path, redo, claims):
    operator, attend = on_call(tmp_path)
    operator.cases[0].told.add("partial")
    attempts = [AttemptReport("step", "succeeded"), AttemptReport("step", redo)]
    step = StepReport("w0-a-0", "step", "succeeded", attempts=attempts, failed_items=["4"])
    look = attend("partial", step)[0]
    assert [claim["state"] for claim in look["cut_off"]] == claims


@pytest.mark.parametrize(("deaths", "same"), [(4, True), (3, False)])
def test_two_losses_after_as_many_attempts_are_told_apart(deaths, same):
    def claim(times):
        error = Error("WorkerLostError", f"Its process died {times} times")
        attempts = [AttemptReport("step", "lost")] * 4
        return _cut_off(StepReport("w0-a-0", "step", "lost", error=error, attempts=attempts))

    assert (claim(4) == claim(deaths)) == same


def test_a_violations_story_has_the_ids_the_report_and_the_faults():
    story = Story().start("a").fault("cut-store").errback().fails("a", report=["w0-a-0 lost one"])
    [text] = story.resumed("a", "b").summary().stories()
    for part in ("Workflow 0", "chain(a, b)", "lost-alive", "kind=cut-store", "w0-a-0 lost one"):
        assert part in text
