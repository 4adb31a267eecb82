"""A slow step seizes its token before it ends, and a quick one does not. Both must end alike.

Elsewhere it depends on the machine's load which of the two a step is. Here it is certain.
"""

import pytest

from failwell.core import records
from lab import Lab
from lab.matrix import Matrix, Outcomes
from lab.shapes import SHAPES

pytestmark = pytest.mark.worker

FAULTS = ["exception", "retries_spent", "stop"]


@pytest.fixture(
    scope="module",
    params=[(store, pace) for store in ("redis", "postgres") for pace in ("quick", "slow")],
    ids="-".join,
)
def lab(request, servers):
    store, pace = request.param
    # A quick step relies on a lease that it cannot have outlasted, also on a busy machine.
    with Lab(*servers(store), lab_quick=pace == "quick", failwell_lease="15s") as lab:
        lab.worker(settings={"imports": ["lab.pace"]})
        yield lab


def test_only_a_slow_step_seizes(lab):
    case = lab.case()
    result = case.step("X", "exception").on_error(case.errback(gate="go")).delay()
    case.wait("errback")
    store = lab.app.failwell_context.store
    [run] = store.find(result.id)
    statuses = [state.status for state in store.load(run).step_states.values()]
    case.open()
    assert statuses == [records.HELD if lab.settings["lab_quick"] else records.ENDING]
    assert lab.ended(result).state == "failed"


@pytest.mark.expects_log("stopped: access revoked")
def test_every_shape_succeeds_fails_and_resumes(lab):
    matrix = Matrix(lab, FAULTS)
    for cell in [*matrix.healthy.values(), *matrix.cells.values()]:
        cell.submit()
    outcomes = Outcomes(matrix)
    for stage in ("ends", "resumes"):
        for shape in SHAPES:
            for fault in FAULTS:
                outcomes.check(stage, shape, fault)
