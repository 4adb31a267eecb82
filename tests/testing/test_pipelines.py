"""Every sequence of up to four stages, healthy and with each stage failing, in the test mode."""

import gc
import json
import logging

import pytest

from lab import shapes
from lab.bench import Bench
from lab.pipelines import LINKS, SEQUENCES, Trial, faults_of, run_all, shape_of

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
