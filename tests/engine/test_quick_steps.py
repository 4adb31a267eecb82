"""A slow step seizes its token before it ends, and a quick one does not. Both must end alike.

Elsewhere it depends on the machine's load which of the two a step is. Here it is certain.
"""

import pytest

from failwell.core import records
from lab import Lab
from lab.matrix import Matrix, Outcomes
from lab.shapes import SHAPES
from support import wait_for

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
        lab.main = lab.worker(settings={"imports": ["lab.pace"]})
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


@pytest.mark.expects_log(r"lab\.late\S+ finished late")
def test_of_two_live_deliveries_only_one_passes_its_failure_on(lab):
    case = lab.case()
    step = case.step("X", "exception", task="late", gate="go")
    result = step.on_error(case.errback(gate="told")).delay()
    case.wait_started("X")
    lab.redeliver()
    case.wait("start", 2)
    case.open()
    late = f"{result.id}] finished late"
    wait_for(lambda: late in lab.main.log() or len(case.events("errback")) > 1)
    case.open("told")
    assert lab.ended(result).state == "failed"
    assert len(case.events("errback")) == 1


def redelivered_in_its_errback(lab, case, **options):
    step = case.step("X", "exception", task="late").set(**options)
    result = step.on_error(case.errback(gate="told")).delay()
    case.wait("errback")
    lab.redeliver()
    return result


def test_a_delivery_waits_for_one_that_is_passing_its_failure_on(lab):
    result = redelivered_in_its_errback(lab, case := lab.case())
    store = lab.app.failwell_context.store
    [run] = store.find(result.id)
    wait_for(lambda: any(state.deaths for state in store.load(run).step_states.values()))
    case.open("told")
    dropped = f"{result.id}] is dropped"
    wait_for(lambda: dropped in lab.main.log() or len(case.events("start")) > 1)
    assert lab.ended(result).state == "failed"
    assert (case.names("start"), len(case.events("errback"))) == (["X"], 1)


def test_it_runs_well_within_its_time_limit_if_that_one_never_closes(lab):
    result = redelivered_in_its_errback(lab, case := lab.case(), time_limit=30)
    case.wait("start", 2)
    assert lab.ended(result).state == "failed"
    case.open("told")
    assert [one["type"] for one in case.events("errback")] == ["Boom", "Boom"]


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
