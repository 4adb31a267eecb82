"""The shapes-by-faults matrix in the test mode, with the checks that real workers must pass."""

from dataclasses import replace
from unittest import mock

import pytest
from celery import current_task
from celery.exceptions import SoftTimeLimitExceeded

import lab.tasks
from lab import Boom
from lab.bench import Bench
from lab.matrix import FAULTS, Matrix, Outcomes
from lab.shapes import SHAPES

pytestmark = [
    pytest.mark.worker,
    pytest.mark.timeout(400),
    # Celery 5.7 catches this one itself.
    pytest.mark.expects_log(r"^Errback lab\.errback raised .*the errback broke"),
    pytest.mark.expects_log(
        "stopped: access revoked", "stopped: AccessRevoked: by the user", r"is lost: \S+ died"
    ),
]

#: The faults that a test can also arrange beforehand, so that they strike in place of the body.
ARRANGED = {
    "exception": lambda worker, **which: worker.fail("lab.step", Boom("it broke"), **which),
    "expired": lambda worker, **which: worker.expire("lab.step", **which),
    "soft_limit": lambda worker, **which: worker.time_out("lab.step", soft=True, **which),
    "hard_limit": lambda worker, **which: worker.time_out("lab.step", **which),
    "child_killed": lambda worker, **which: worker.lose("lab.step", process_only=True, **which),
    "worker_killed": lambda worker, **which: worker.lose("lab.step", **which),
}


def strike_in_the_body(worker):
    """Where X would hang or kill itself, it meets what a real worker would do to it."""
    fault = current_task.request.kwargs["case"].split(".")[1]
    if fault == "soft_limit":
        raise SoftTimeLimitExceeded
    if fault == "hard_limit":
        worker.time_out_now()
    if fault == "terminated":
        worker.app.control.revoke(current_task.request.id, terminate=True)
        pytest.fail("The task outlived its termination")
    worker.lose_now(process_only=fault == "child_killed")


def submit(matrix):
    matrix.lab.app.control.revoke([cell.ids["X"] for cell in matrix.of("revoked")])
    for cell in [*matrix.healthy.values(), *matrix.cells.values()]:
        cell.submit()


@pytest.fixture(scope="module")
def errors():
    with Bench() as bench:
        deadly = dict.fromkeys(
            ("hang", "kill_child"), lambda *_: strike_in_the_body(bench.test_worker)
        )
        with mock.patch.dict(lab.tasks.FAULTS, deadly):
            submit(matrix := Matrix(bench))
            return Outcomes(matrix).errors


@pytest.fixture(scope="module")
def errors_when_arranged():
    with Bench() as bench:
        matrix = Matrix(bench, ARRANGED)
        for (_, name), cell in matrix.cells.items():
            cell.fault = replace(cell.fault, does=None, options={}, starts=0)
            cell.step = cell.case.step
            ARRANGED[name](bench.test_worker, when=lambda call, id=cell.ids["X"]: call.id == id)
        submit(matrix)
        return Outcomes(matrix).errors


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_cell_ends_and_resumes(errors, fault, shape):
    for stage in ("ends", "resumes"):
        if error := errors.get((stage, shape, fault)):
            raise error


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fault", ARRANGED)
def test_cell_with_an_arranged_fault(errors_when_arranged, fault, shape):
    for stage in ("ends", "resumes"):
        if error := errors_when_arranged.get((stage, shape, fault)):
            raise error
