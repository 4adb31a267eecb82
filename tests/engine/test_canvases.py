"""Canvases that Celery sends wrongly, on real workers with counting and with polling chords."""

import random

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError
from kombu.exceptions import ContentDisallowed

import failwell
from failwell.adapters.compat import as_current
from lab import Boom, Lab, shapes
from lab.pipelines import LINKS, SEQUENCES, UNFOLDED, Trial, faults_of, leaves, run_all, shape_of
from lab.shapes import Chain, Chord, Group

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def lab(servers, request):
    # Celery 5.6 sends a chain that begins with a group or chord through the current app.
    with Lab(*servers(request.param)) as lab, as_current(lab.app):
        lab.worker(concurrency=2)
        yield lab


def test_a_sample_of_pipelines_runs_in_order_ends_and_resumes(lab):
    dice, links = random.Random(1), list(LINKS | UNFOLDED)
    reported = [("group", "group", "group"), ("fan", "group"), ("fan", "chain"), ("fan", "fan")]
    trials = []
    for number, kinds in enumerate(reported + dice.sample(SEQUENCES, 8)):
        for bad in (None, dice.choice(faults_of(kinds)[1:])):
            trials.append(Trial(lab, shape_of(kinds), links[number % len(links)], bad))
    run_all(trials)


def three_groups(case, bad=None):
    pairs = ("ab", "cd", "ef")
    groups = [group([case.step(n, "exception" * (n == bad)) for n in pair]) for pair in pairs]
    return shapes.piped(*groups)


def test_nothing_runs_after_a_group_that_failed(lab):
    case = lab.case()
    result = three_groups(case, "d").delay()
    with pytest.raises(Boom):
        result.get(timeout=60)
    states = case.states(lab.ended(result))
    assert states == dict.fromkeys("abc", "succeeded") | {
        "d": "failed",
        "e": "skipped",
        "f": "skipped",
    }
    assert case.names("start") == list("abcd")


def test_the_results_of_a_frozen_workflow_keep_their_ids_and_parents(lab):
    case = lab.case()
    groups = [group([case.task("step", name=name) for name in pair]) for pair in ("ab", "cd", "ef")]
    workflow = shapes.piped(*groups)
    frozen = workflow.freeze()
    sent = workflow.delay()
    lab.ended(sent)
    ran = {start["name"]: start["id"] for start in case.events("start")}
    for result in (frozen, sent):
        stages = (result.parent.parent, result.parent, result)
        assert [leaf.id for stage in stages for leaf in leaves(stage)] == [ran[n] for n in "abcdef"]
        assert result.parent.get(timeout=30) == ["c([a(), b()])", "d([a(), b()])"]


@pytest.mark.parametrize("bad", ["a", "d", "e"])
def test_the_errback_of_a_chain_with_a_group_for_a_body_runs_once(lab, bad):
    case = lab.case()
    a, b, c, d, e, f = (case.step(name, "exception" * (name == bad)) for name in "abcdef")
    c.on_error(case.errback(name="own"))
    result = (chord([a, b], group(c, d)) | (e | f)).on_error(case.errback()).delay()
    lab.ended(result)
    assert case.names("errback") == (["errback", "own"] if bad == "a" else ["errback"])


def test_each_part_of_a_chain_keeps_its_priority(lab):
    case = lab.case()
    a, b, c, d, e, f, g = case.steps("abcdefg")
    header = [b.set(priority=3), c]
    fan = chord([d.set(priority=6)], group(e, f).set(priority=9))
    last = chord([g], case.step("h").set(priority=6))
    # With an option, or 5.6.0 and before would fold the two chords into one as they build it.
    lab.ended(chain(a, chord(header, fan), last, app=lab.app).delay())
    seen = {start["name"]: start["priority"] for start in case.events("start") if start["priority"]}
    assert seen == {"b": 3, "d": 6, "e": 9, "f": 9, "h": 6}


@pytest.mark.parametrize(
    ("around", "value"),
    [
        (["login", "self"], "c(b(X(a())))"),
        ([["login", "other"], "self"], "c(b(X(a())))"),
        (["login", "self", "note"], "c(b(note(X(a()))))"),
        (["self", "note"], "c(b(note(X(a()))))"),
    ],
)
def test_a_step_that_sends_itself_in_a_new_chain_keeps_the_rest_of_its_own(lab, around, value):
    case = lab.case()
    a, b, c = case.steps("abc")
    result = (a | case.step("X", "log_in_first", around=around) | b | c).delay()
    assert result.get(timeout=60) == value
    run, done = lab.ended(result), case.names("done")
    assert (run.state, run.counts) == ("succeeded", {"succeeded": len(done)})
    assert len(set(done)) == len(done)
    assert [run.steps[at].id for at in (0, -2, -1)] == [a.id, b.id, c.id]


def test_a_chain_ends_and_resumes_if_what_its_step_sent_before_itself_fails(lab):
    case = lab.case()
    again = case.step("X", "log_in_first", around=["login", "self"], then="exception")
    result = chord([again | case.step("b"), case.step("s")], case.step("c")).delay()
    with pytest.raises((Boom, ChordError), match="it broke"):
        result.get(timeout=60)
    assert lab.ended(result).counts == {"succeeded": 1, "failed": 1, "skipped": 3}
    case.mend()
    assert lab.resume(result).get(timeout=60) == "c([b(X()), s()])"


def test_the_rest_runs_once_if_the_step_that_sent_itself_returns(lab):
    case = lab.case()
    again = case.step("X", "log_in_first", around=["login", "self"], returns=True)
    assert lab.ended((again | case.step("b")).delay()).state == "succeeded"
    assert case.names("start") == ["X", "X", "b", "login"]


UNREADABLE = {
    "first": Chain("X", "b", Group("c", "d")),
    "middle": Chain("a", "X", "b"),
    "header": Chord(("s", "X"), "b"),
    "body": Chain(Chord(("s", "t"), "X"), "b"),
    "chain in a header": Chord((Chain("X", "a"), "s"), "b"),
}


@pytest.mark.parametrize("place", UNREADABLE)
def test_a_step_that_the_worker_may_not_decode_ends_its_workflow(lab, place):
    case, shape = lab.case(), UNREADABLE[place]

    def step(name):
        return case.step(name).set(serializer="pickle") if name == "X" else case.step(name)

    workflow = shapes.build(case, shape, step).on_error(case.errback())
    failwell.on_end(workflow, case.task("ended")).delay()
    for name in shapes.finals(shape):
        with pytest.raises((ContentDisallowed, ChordError), match="untrusted content"):
            case.result(name).get(timeout=60)
    run = lab.ended(case.id("X"))
    assert (run.cause.id, run.cause.error.type) == (case.id("X"), "ContentDisallowed")
    assert len(run.steps) == len(shapes.names(shape))
    assert {*case.names("start"), "X"} == set(shapes.started(shape, "X")[0])
    assert [one["cause"] or one["type"] for one in case.events("errback")] == ["ContentDisallowed"]
    assert [one["summary"]["state"] for one in case.wait("ended")] == ["failed"]


@pytest.mark.parametrize(
    "shape", [Chain("x", "y"), Chord(("x", "y"), "z"), Chord(("w", "x"), Chain("y", "z"))], ids=str
)
@pytest.mark.parametrize("lab", ["redis"], indirect=True)
def test_a_workflow_added_to_a_chord_is_part_of_its_run(lab, shape):
    case = lab.case()
    added = shapes.build(case, shape, lambda name: case.step(name, "exception" * (name == "y")))
    adder = case.step("a", "add_workflow", workflow=chain(added, shadow=None))
    result = chord([adder], case.step("b")).delay()
    assert lab.ended(result).cause.id == case.id("y")
    case.mend()
    assert sorted(lab.resume(result).get(timeout=60)) == sorted(
        f"b([a(), {shapes.interpret(shape)[1]}])"
    )
    assert lab.ended(result).counts == {"succeeded": len(shapes.names(shape)) + 2}
