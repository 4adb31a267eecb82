"""Every sequence of up to four stages, healthy and with each stage failing, in the test mode."""

import gc
import json
import logging

import pytest

from lab import shapes
from lab.bench import Bench
from lab.pipelines import LINKS, SEQUENCES, Trial, faults_of, run_all, shape_of
from lab.shapes import Chain, Chord, Group, Replace

PARTS = 40


@pytest.fixture(scope="module")
def workflows():
    """Celery builds the very same canvas from about half of them, and that runs only once."""
    found = {}
    with Bench() as bench:
        case = bench.case()
        for kinds in SEQUENCES:
            shape = shape_of(kinds)
            places = {name: place for place, name in enumerate(shapes.names(shape))}
            steps = {name: case.task("step", name=place) for name, place in places.items()}
            for name, link in LINKS.items():
                built = shapes.build(case, shape, lambda n, s=steps: s[n].clone(), link=link)
                canvas = json.dumps(built)
                for bad in faults_of(kinds):
                    found.setdefault((canvas, places.get(bad)), (shape, name, bad))
    return list(found.values())


@pytest.fixture(autouse=True)
def seldom_collecting():
    """It saves a tenth of the time."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("part", range(PARTS))
def test_each_runs_in_order_ends_and_resumes(workflows, part, caplog):
    caplog.set_level(logging.CRITICAL, "celery")  # Its tracebacks are slow to format.
    caplog.handler.setLevel(logging.WARNING)
    with Bench() as bench:
        for workflow in workflows[part::PARTS]:
            run_all([Trial(bench, *workflow)])
    assert caplog.messages == []


@pytest.mark.parametrize("kinds", [("fan", "fan"), ("task", "fan", "group"), ("fan", "chain")])
@pytest.mark.parametrize("link", LINKS)
def test_one_that_is_cancelled_half_way_resumes(kinds, link):
    with Bench() as bench:
        trial = Trial(bench, shape_of(kinds), link)
        trial.send()
        for _ in range(3):
            bench.test_worker.step()
        bench.cancel(trial.result)
        assert bench.ended(trial.result).state == "cancelled"
        trial.result = bench.resume(trial.result)
        trial.check_succeeded()


def test_a_replacement_stays_in_its_branch_when_an_earlier_one_plans_its_step_again():
    header = (Replace("r", Chain("a", "b")), Chain("s", "t", "u", "v"))
    twice = Replace("q", Chain("d", Replace("p", Chain("e", "f"))))
    shape = Chain("x", Chord(header, "c"), Group(twice, "z"))
    with Bench() as bench:
        case = bench.case()
        bench.test_worker.fail("lab.step", when=lambda call: call.kwargs["name"] == "z")
        result = shapes.build(case, shape, case.step).delay()
        bench.ended(result)
        assert [one.id for one in bench.resume(result).results] == [case.id("q"), case.id("z")]


def test_a_chord_beside_a_replacement_still_counts_as_a_member():
    inner = Chord((Replace("r", Chain("a", "b")), Chord(("X", "s"), "t")), "c")
    with Bench() as bench:
        case = bench.case()
        bench.test_worker.fail("lab.step", when=lambda call: call.kwargs["name"] == "X")
        result = shapes.build(case, Chain("x", Chord(("u", inner), "d")), case.step).delay()
        assert bench.ended(result).counts == {"succeeded": 5, "failed": 1, "skipped": 3}
        assert bench.resume(result).get().startswith("d(")
