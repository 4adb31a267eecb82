"""The chaos checker on made-up diaries: it must see each broken promise, and excuse few."""

import sys
from copy import deepcopy
from pathlib import Path

import pytest

# The chaos package is not installed: it lives beside the tests.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from chaos.cluster import Options
from chaos.flows import Flow, Step, compute, generate
from chaos.history import History
from chaos.summary import Summary

A = compute("a", None)
B = compute("b", A)
CHORD = ["chord", Step("a"), Step("b"), Step("c")]
GROUP = ["group", Step("a"), Step("b")]


class Story:
    """Writes the diary of one workflow, a tenth of a second between entries."""

    def __init__(self, tree=None, **options):
        self.flow = Flow(0, tree or ["chain", Step("a"), Step("b")])
        self.options, self.entries, self.now = Options(**options), [], 100.0
        self.add("accepted", since=self.now)

    def add(self, event, **fields):
        self.now += 0.1
        self.entries.append({"at": self.now, "event": event, "flow": 0, **fields})
        return self

    def later(self, seconds=60):
        self.now += seconds
        return self

    def published(self):
        """Moves the workflow's publishing to now."""
        del self.entries[0]
        return self.add("accepted", since=self.now)

    def by(self, event, worker="one", pid=1, **fields):
        return self.add(event, worker=worker, pid=pid, **fields)

    def start(self, name, redelivered=False, **fields):
        self.by("received", step=name, worker=fields.get("worker", "one"))
        fields = {"input": self.flow.inputs[name], "retries": 0} | fields
        return self.by("start", step=name, redelivered=redelivered, **fields)

    def end(self, name, outcome="ok"):
        return self.by("end", step=name, outcome=outcome)

    def ran(self, name, outcome="ok", **fields):
        return self.start(name, **fields).end(name, outcome)

    def sent(self, name):
        return self.by("sent", step=name, since=self.now)

    def errback(self, name="a"):
        return self.by("errback", id=f"w0-{name}", error="ValueError()")

    def on_end(self, state, redelivered=False):
        return self.by("on_end", state=state, redelivered=redelivered)

    def fault(self, kind, **fields):
        self.add("fault", kind=kind, since=self.now + 0.05, until=self.now + 0.1, **fields)
        del self.entries[-1]["flow"]
        return self

    def look(self, state, answer, lost=(), **fields):
        lost = [{"id": f"w0-{name}", "worker": "one"} for name in lost]
        return self.add("look", state=state, answers=[answer], lost=lost, **fields)

    def succeeds(self):
        return self.on_end("succeeded").look("succeeded", "SUCCESS", value=self.flow.value)

    def fails(self, lost=()):
        return self.on_end("failed").look("failed", "FAILURE", lost)

    def resumed(self, *names):
        self.add("resume")
        for name in names:
            self.ran(name)
        return self.succeeds()

    def summary(self):
        return Summary(History([self.flow], self.entries, self.options))

    def found(self):
        return {(one.rule, limit) for one, limit in self.summary().found}


def broken(*rules):
    return {(rule, None) for rule in rules}


def test_a_seed_decides_the_workflows():
    assert generate(1, 50) == generate(1, 50) != generate(2, 50)
    assert generate(1, 50)[:20] == generate(1, 20)


def test_a_flow_knows_its_inputs_order_and_value():
    flow = Flow(0, ["chain", Step("a"), ["chord", Step("b"), Step("c", "allowed"), Step("d")]])
    assert flow.inputs == {"a": None, "b": A, "c": A, "d": [B, "default"]}
    assert flow.steps["d"].after == ("b", "c")
    assert flow.value == compute("d", [B, "default"])


def test_kept_promises_pass():
    assert not Story().ran("a").ran("b").succeeds().found()
    assert not Story().ran("a").ran("b", "fails").errback().fails().resumed("b").found()


@pytest.mark.parametrize(("state", "answer"), [("running", "FAILURE"), ("failed", "PENDING")])
def test_a_workflow_must_end_for_report_and_for_get(state, answer):
    story = Story().ran("a", "fails").errback().look(state, answer).resumed("a", "b")
    assert story.found() == broken("unended")


def test_a_wrong_value():
    story = Story().ran("a").ran("b").on_end("succeeded").look("succeeded", "SUCCESS", value=7)
    assert story.found() == broken("value")


def test_a_success_that_no_task_recorded():
    assert Story().ran("a").succeeds().found() == broken("value")


def test_a_wrong_input():
    assert Story().ran("a").ran("b", input=7).succeeds().found() == broken("order")


def test_a_step_after_a_failed_one():
    story = Story().ran("a", "fails").errback().ran("b").fails().resumed("a")
    assert story.found() == broken("order")


def test_a_paused_worker_that_goes_on():
    story = Story().start("a").fault("long-pause", worker="one").errback().end("a").ran("b")
    assert story.fails(lost="a").resumed("a").found() == broken("order")


def test_a_resume_that_repeats_a_success():
    story = Story().ran("a").ran("b", "fails").errback().fails().resumed("a", "b")
    assert story.found() == broken("repeat")


def test_a_lost_step_may_be_resumed_although_its_body_had_finished():
    story = Story().ran("a").fault("kill-worker", worker="one").errback().fails(lost="a")
    assert not story.resumed("a", "b").found()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("redelivered", [False, True])
def test_only_a_redelivered_acks_late_step_may_run_twice(late, redelivered):
    story = Story(Step("a", acks_late=late)).ran("a").fault("kill-worker", worker="one")
    story.ran("a", redelivered=redelivered).succeeds()
    assert story.found() == (set() if late and redelivered else broken("repeat"))


@pytest.mark.parametrize(("calls", "rule"), [(0, "errback-missing"), (2, "errback-extra")])
def test_a_failure_has_one_errback(calls, rule):
    story = Story().ran("a", "fails")
    for _ in range(calls):
        story.errback()
    assert story.fails().resumed("a", "b").found() == broken(rule)


def test_a_stop_has_no_errback():
    story = Story().ran("a", "stops").errback().on_end("stopped").look("stopped", "REVOKED")
    assert story.resumed("a", "b").found() == broken("errback-extra")


def test_a_group_has_one_errback_for_each_failed_member():
    def found(*errbacks):
        story = Story(GROUP).ran("a", "fails").ran("b", "fails")
        for name in errbacks:
            story.errback(name)
        return story.fails().resumed("a", "b").found()

    assert not found("a", "b")
    assert found("a", "a") == broken("errback-extra", "errback-missing")


def test_the_handler_runs_once_at_the_end_with_the_right_state():
    def ends(story):
        return story.look("succeeded", "SUCCESS", value=B).found()

    assert ends(Story().ran("a").ran("b")) == broken("on-end-missing")
    assert ends(Story().ran("a").ran("b").on_end("stopped")) == broken("on-end-wrong")
    assert ends(Story().ran("a").on_end("succeeded").ran("b")) == broken("on-end-wrong")
    twice = Story().ran("a").ran("b").on_end("succeeded").on_end("succeeded")
    assert ends(twice) == broken("on-end-extra")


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
        ("cut", {}, False),
    ],
)
def test_a_lost_step_needs_a_fault_on_its_own_process(fault, victim, explained):
    story = Story().start("a").fault(fault, **victim).errback().fails(lost="a").resumed("a", "b")
    assert story.found() == (set() if explained else broken("lost-alive"))


@pytest.mark.parametrize(("victim", "explained"), [("one", True), ("two", False)])
def test_a_chords_lost_poll_needs_a_fault_on_its_worker(victim, explained):
    story = Story(["chord", Step("a"), Step("b")]).ran("a").fault("kill-worker", worker=victim)
    story.errback().fails(lost=["poll"]).resumed("b")
    assert story.found() == (set() if explained else broken("lost-alive"))


def test_a_kill_does_not_explain_a_step_that_its_process_had_left_behind():
    story = Story().ran("a").by("start", flow=1).fault("kill-worker", worker="one")
    assert story.errback().fails(lost="a").resumed("a", "b").found() == broken("lost-alive")


@pytest.mark.parametrize(
    ("redelivered", "since_outage", "limit"),
    [(True, 0, "redelivered-without-journal"), (False, 0, None), (True, 60, None)],
)
def test_an_outage_excuses_only_a_redelivery_within_it(redelivered, since_outage, limit):
    story = Story(Step("a")).ran("a").later().fault("cut").later(since_outage)
    assert story.ran("a", redelivered=redelivered).succeeds().found() == {("repeat", limit)}


@pytest.mark.parametrize(
    ("sent", "since_outage", "limit"),
    [(2, 0, "resent-without-journal"), (1, 0, None), (2, 60, None)],
)
def test_a_handler_may_be_sent_and_run_twice_only_in_an_outage(sent, since_outage, limit):
    story = Story(Step("a")).ran("a").fault("drop-replies").later(since_outage)
    for _ in range(sent):
        story.sent("on_end")
    assert story.on_end("succeeded").succeeds().found() == {("on-end-extra", limit)}


@pytest.mark.parametrize(
    ("fault", "explained"), [("restart-journal", True), ("restart-broker", False), ("cut", False)]
)
def test_a_step_whose_body_succeeded_fails_only_for_want_of_results(fault, explained):
    story = Story(CHORD).ran("a").ran("b").fault(fault).errback().fails().resumed("c")
    assert story.found() == (set() if explained else broken("on-end-wrong"))


@pytest.mark.parametrize(("since_outage", "limit"), [(0, "allowed-without-journal"), (60, None)])
def test_an_allowed_failure_may_be_missed_only_in_an_outage(since_outage, limit):
    story = Story(Step("a", "allowed")).fault("freeze").later(since_outage).ran("a", "allowed")
    assert story.succeeds().found() == {("on-end-wrong", limit)}


@pytest.mark.parametrize(("members", "limit"), [("bc", "killed-while-sending"), ("b", None)])
def test_only_a_group_can_be_half_sent(members, limit):
    story = Story(["chain", Step("a"), ["chord", *map(Step, members), Step("d")]]).ran("a")
    story.fault("kill-worker", worker="one").ran("b").errback().fails(lost="a")
    assert story.resumed("a", *members[1:], "d").found() == {("order", limit)}


def test_plain_celery_is_held_to_what_it_has():
    story = Story(Step("a"), plain=True).ran("a").fault("cut").ran("a", redelivered=True)
    assert story.look(None, "SUCCESS", value=A).found() == broken("repeat")
    killed = Story(plain=True).start("a").fault("kill-worker", worker="one").look(None, "PENDING")
    assert killed.found() == broken("unended", "value", "errback-missing")


@pytest.mark.parametrize(("pid", "limit"), [(1, "handler-killed"), (2, None)])
def test_a_second_errback_needs_the_death_of_the_first_ones_process(pid, limit):
    story = Story().ran("a", "fails").errback().fault("kill-child", worker="one", pid=pid)
    assert story.errback().fails().resumed("a", "b").found() == {("errback-extra", limit)}


def test_the_broker_is_blamed_only_for_a_message_that_it_held_during_a_fault():
    def limits(story):
        return {limit for _, limit in story.look("running", "PENDING").found()}

    def kill(story):
        return story.fault("kill-worker", worker="two")

    assert limits(kill(Story().ran("a").sent("b"))) == {"broker-lost-message"}
    assert limits(kill(Story(setup="rabbitmq").ran("a").sent("b"))) == {None}
    assert limits(kill(Story().ran("a"))) == {None}, "never sent"
    assert limits(kill(Story().ran("a").sent("b").by("received", step="b"))) == {None}
    assert limits(Story().ran("a").sent("b")) == {None}, "no fault"
    overtaken = Story().ran("a").sent("b").by("sent", flow=1, step="a", since=100.65)
    overtaken.by("received", flow=1, step="a")
    assert limits(kill(deepcopy(overtaken))) == {"broker-lost-message"}, "still in its socket"
    assert limits(kill(overtaken.later(2))) == {None}


def test_a_group_must_not_end_early_though_it_was_published_in_an_outage():
    story = Story(GROUP).fault("cut")
    outage = story.entries[-1]
    story.published()
    outage["until"] += 0.2
    story.ran("a").on_end("succeeded").ran("b")
    story.look("succeeded", "SUCCESS", value=story.flow.value)
    assert story.found() == broken("on-end-wrong")


def test_a_step_that_died_and_was_redelivered_in_an_outage_is_only_a_repeat():
    story = Story(Step("a")).start("a").fault("kill-worker", worker="one").fault("cut")
    story.start("a", redelivered=True, pid=2).by("end", pid=2, step="a", outcome="ok")
    assert story.succeeds().found() == {("repeat", "redelivered-without-journal")}


@pytest.mark.parametrize(("killed", "limit"), [(True, "resent-without-journal"), (False, None)])
def test_a_sending_goes_unwritten_only_if_something_struck(killed, limit):
    story = Story().ran("a")
    if killed:
        story.fault("kill-worker", worker="two")
    story.ran("b").sent("b").fault("cut").ran("b")
    assert story.succeeds().found() == {("repeat", limit)}


@pytest.mark.parametrize(
    "unlike", [None, "no fault", "sent twice", "later", "another state", "not redelivered"]
)
def test_a_handler_is_redelivered_only_while_it_runs(unlike):
    story = Story(Step("a")).ran("a").sent("on_end")
    if unlike == "sent twice":
        story.sent("on_end")
    if unlike != "no fault":
        story.fault("restart-broker")
    story.on_end("succeeded").later(5 * (unlike == "later"))
    story.on_end(
        "failed" if unlike == "another state" else "succeeded", unlike != "not redelivered"
    )
    story.look("succeeded", "SUCCESS", value=A)
    limit = None if unlike else "handler-redelivered"
    assert story.found() == {("on-end-extra", limit)}


@pytest.mark.parametrize(("gap", "limit"), [(0, "killed-before-replay"), (60, None)])
def test_a_finished_step_is_lost_only_if_its_worker_had_no_time_to_say_so(gap, limit):
    story = Story().start("a").fault("cut").end("a").by("start", flow=1).later(gap)
    story.fault("kill-worker", worker="one").errback().fails(lost="a").resumed("a", "b")
    assert story.found() == {("lost-alive", limit)}


@pytest.mark.parametrize(("fault", "limit"), [("cut", "killed-before-replay"), ("warm-stop", None)])
def test_a_chord_stays_as_a_lost_member_left_it_only_in_an_outage(fault, limit):
    story = Story(CHORD).ran("b").fault(fault, worker="two")
    story.ran("a", "stops").fault("long-pause", worker="one").fails(lost="a")
    story.add("not-resumed", error="CannotResume()")
    assert story.found() == {("errback-missing", limit), ("value", limit)}


@pytest.mark.parametrize(("gap", "explained"), [(0, True), (5, False)])
def test_a_step_may_be_paused_between_its_claim_and_its_first_line(gap, explained):
    story = Story().fault("long-pause", worker="one").errback().later(gap).ran("a")
    found = story.fails(lost="a").resumed("a", "b").found()
    assert found == (set() if explained else broken("lost-alive"))


@pytest.mark.parametrize(
    ("fault", "limit"), [("cut", "unfenced-without-journal"), ("warm-stop", None)]
)
def test_a_lost_steps_successor_runs_only_if_no_journal_could_fence_it(fault, limit):
    story = Story().fault(fault, worker="two").ran("a").fault("kill-worker", worker="one")
    assert story.errback().ran("b").fails(lost="a").resumed("a").found() == {("order", limit)}


@pytest.mark.parametrize("setup", ["rabbitmq", "redis"])
def test_no_chord_may_take_a_lost_members_result(setup):
    story = Story(CHORD, setup=setup).ran("b").ran("a")
    story.fault("long-pause", worker="one").ran("c").on_end("failed")
    story.look("failed", "SUCCESS", "a", value=story.flow.value).resumed("a")
    assert story.found() == broken("order", "errback-missing")


def test_a_replacement_waits_for_the_broker():
    story = Story(["replace", Step("a", "replaces"), Step("b", heir_of="a")])
    story.ran("a").fault("restart-broker").errback().fails().resumed("a", "b")
    assert story.found() == broken("on-end-wrong")


@pytest.mark.parametrize("sent", ["bcbc", "bcb"])
def test_each_step_after_the_handler_must_be_a_copy(sent):
    story = Story(["chain", *map(Step, "abc")]).ran("a")
    for name in sent:
        story.sent(name)
    story.ran("b").ran("c").fault("freeze").on_end("succeeded").ran("b").ran("c")
    found = story.look("succeeded", "SUCCESS", value=story.flow.value).found()
    assert ("on-end-wrong", "resent-without-journal" if sent == "bcbc" else None) in found


@pytest.mark.parametrize(("gap", "limit"), [(2, "killed-before-replay"), (4, None)])
def test_an_errback_runs_again_only_if_its_worker_had_no_time_to_record_it(gap, limit):
    story = Story().ran("a", "fails").errback().fault("cut").later(gap)
    story.fault("long-pause", worker="one").later().errback().fails().resumed("a", "b")
    assert story.found() == {("errback-extra", limit)}


def test_a_copy_that_dies_after_its_step_has_succeeded_is_only_a_repeat():
    story = Story(Step("a")).fault("cut").ran("a", redelivered=True).start("a", pid=2)
    story.fault("kill-child", worker="one", pid=2)
    assert story.succeeds().found() == {("repeat", "redelivered-without-journal")}


@pytest.mark.parametrize(("ids", "limit"), [("xy", "resent-without-journal"), ("xx", None)])
def test_a_handlers_ids_show_how_often_it_was_sent(ids, limit):
    story = Story(Step("a")).ran("a").sent("on_end").fault("freeze")
    for one in ids:
        story.by("received", step="on_end", id=one)
    assert story.on_end("succeeded").succeeds().found() == {("on-end-extra", limit)}


def test_a_member_that_was_paused_in_its_body_must_be_fenced():
    story = Story(CHORD, setup="rabbitmq").ran("b").start("a")
    pause = story.fault("long-pause", worker="one").entries[-1]
    pause["until"] = story.later(10).end("a").now + 0.01
    story.ran("c").on_end("failed").look("failed", "SUCCESS", "a", value=story.flow.value)
    assert story.resumed("a").found() == broken("order", "errback-missing")


def test_a_successor_must_be_fenced_once_the_journal_is_back():
    story = Story().fault("cut").ran("a").fault("kill-worker", worker="one").later().errback()
    story.on_end("failed").later().ran("b").look("failed", "FAILURE", "a").resumed("a")
    assert story.found() == broken("order", "on-end-wrong")


def test_a_lost_member_that_did_not_end_its_chord_excuses_nothing():
    story = Story(CHORD).fault("cut").ran("a")
    story.fault("kill-worker", worker="one").later().ran("b", "fails").fails(lost="a")
    story.add("not-resumed", error="CannotResume()")
    assert story.found() == broken("errback-missing", "value")


def test_an_outage_does_not_excuse_two_runs_that_the_journal_saw():
    story = Story().ran("a").sent("b").ran("b").sent("b").ran("b").later().sent("b")
    assert story.fault("cut").ran("b").succeeds().found() == broken("repeat")


def test_a_group_that_was_published_after_an_outage_must_end_rightly():
    story = Story(GROUP).fault("cut").later(4).published()
    story.ran("a").ran("b", "fails").errback("b").on_end("succeeded").look("failed", "FAILURE")
    assert story.resumed("b").found() == broken("on-end-wrong")


def test_an_unheard_of_member_does_not_excuse_missing_anothers_failure():
    story = Story(GROUP).fault("cut")
    story.entries[-1]["since"] = 100
    story.later().ran("a", "fails").errback("a").later().on_end("succeeded").ran("b")
    assert ("on-end-wrong", None) in story.fails().resumed("a").found()


@pytest.mark.parametrize("resent", [False, True])
@pytest.mark.parametrize(("since_outage", "gap"), [(4, 3600), (0, 3600), (4, 0), (0, 4)])
def test_a_copy_must_be_dropped_once_the_journal_has_caught_up(since_outage, gap, resent):
    story = Story().ran("a").sent("b").fault("cut").later(since_outage).ran("b").later(gap)
    if resent:
        story.sent("b")
    assert story.ran("b", redelivered=not resent).succeeds().found() == broken("repeat")


@pytest.mark.parametrize(("gap", "limit"), [(1, "redelivered-without-journal"), (4, None)])
def test_a_killed_workers_writes_wait_for_the_next_on_its_host(gap, limit):
    story = Story(Step("a")).fault("cut").ran("a").fault("kill-worker", worker="one").later(8)
    story.by("ready", worker="one.2", flow=None).later(gap).ran("a", redelivered=True)
    assert story.succeeds().found() == {("repeat", limit)}


@pytest.mark.parametrize("fault", [None, "restart-broker"])
def test_an_acks_late_step_that_has_succeeded_does_not_run_on(fault):
    story = Story(Step("a", acks_late=True)).ran("a")
    if fault:
        story.fault(fault)
    for _ in range(5):
        story.ran("a", redelivered=True)
    assert story.succeeds().found() == broken("repeat")


@pytest.mark.parametrize("finished", [False, True])
def test_a_broker_restart_repeats_only_an_acks_late_step_that_is_running(finished):
    story = Story(Step("a", acks_late=True)).start("a")
    if finished:
        story.end("a").later()
    story.fault("restart-broker").start("a", redelivered=True, pid=2)
    story.by("end", pid=2, step="a", outcome="ok")
    if not finished:
        story.end("a")
    assert story.succeeds().found() == broken(*["repeat"] * finished)


def test_a_healthy_run_does_not_fail_once_the_broker_is_back():
    story = Story(CHORD).fault("restart-broker").later(3).ran("a").ran("b").errback()
    assert story.fails().resumed("c").found() == broken("on-end-wrong")


def test_a_step_of_a_chain_waits_for_the_broker():
    story = Story().ran("a").fault("restart-broker").errback().fails().resumed("b")
    assert story.found() == broken("on-end-wrong")


@pytest.mark.parametrize(("gap", "explained"), [(0, True), (60, False)])
def test_a_poll_fails_only_while_the_results_are_away(gap, explained):
    story = Story(CHORD, setup="rabbitmq").ran("a").ran("b").later().fault("restart-journal")
    story.later(gap).by("errback", id="w0-c", error="chord_unlock could not be retried")
    assert story.fails().resumed("c").found() == (set() if explained else broken("on-end-wrong"))


@pytest.mark.parametrize("copy", [False, True])
def test_a_step_that_finished_long_before_its_worker_died_is_not_lost(copy):
    story = Story().ran("a").later(300)
    if copy:
        story.by("received", step="a")
    story.fault("kill-worker", worker="one").errback().fails(lost="a")
    assert story.resumed("a", "b").found() == broken("lost-alive")


@pytest.mark.parametrize(("tree", "limit"), [(GROUP, None), (CHORD, "broker-lost-message")])
def test_only_a_chords_errback_waits_for_another_branchs_lost_message(tree, limit):
    story = Story(tree).fault("kill-worker", worker="two").ran("a", "fails")
    found = story.add("look", state="running", answers=["FAILURE", "PENDING"]).found()
    assert ("errback-missing", limit) in found
    assert ("unended", "broker-lost-message") in found


def test_a_lost_message_does_not_explain_another_branchs_missing_answer():
    story = Story(GROUP).fault("kill-worker", worker="two").ran("a")
    found = story.add("look", state="running", answers=["PENDING", "PENDING"]).found()
    assert found == broken("unended", "value")


@pytest.mark.parametrize(
    ("outage", "explained"),
    [("cut", True), ("restart-journal", True), ("freeze", False), ("restart-broker", False)],
)
def test_a_paused_worker_is_given_up_early_only_if_it_was_disconnected(outage, explained):
    story = Story().start("a").fault("mid-pause", worker="one")
    story.entries[-1]["until"] += 12
    story.later(2).fault(outage).later(9).errback().fails(lost="a").resumed("a", "b")
    assert story.found() == (set() if explained else broken("lost-alive"))


def test_little_more_time_is_excusable_than_the_journal_was_away():
    story = Story().later(80).fault("cut")
    story.entries[-1]["until"] = story.entries[-1]["since"] + 18.35
    assert story.summary().as_dict()["journal"] == {
        "away": pytest.approx(0.18, abs=0.01),
        "excusable": pytest.approx(0.2, abs=0.01),
    }


def test_a_violations_story_has_the_ids_the_report_and_the_faults():
    story = Story().start("a").fault("cut").errback().on_end("failed")
    story.look("failed", "FAILURE", lost="a", report=["w0-a lost one"]).resumed("a", "b")
    [text] = story.summary().stories()
    for part in ("Workflow 0: chain(a, b)", "lost-alive", "kind=cut", "w0-a lost one"):
        assert part in text
