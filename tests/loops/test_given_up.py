"""A step with a loop stands still on a real worker, and the test gives it up meanwhile."""

import time

import pytest

from failwell.core import records
from failwell.engine.step import orphans
from lab import Lab
from support import wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log("is lost", "finished late")]

LEASE = 3


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def lab(request, servers):
    with Lab(*servers(request.param), failwell_lease=f"{LEASE}s") as lab:
        lab.main = lab.worker(pool="threads", concurrency=6)
        yield lab


def test_a_loop_that_wakes_given_up_starts_no_further_item(lab):
    context, cases = lab.app.failwell_context, []

    def freeze(at, swallow=False):
        case = lab.case()
        result = case.task("frozen", at=at, swallow=swallow).delay()
        case.wait("still")
        return case, lab.report(result).id

    def visits(case):
        return "".join(case.names("item"))

    healthy, healthy_run = freeze("a")
    for at, swallow, seen in [("start", False, "abcd"), ("a", False, None), ("a", True, None)]:
        case, run_id = freeze(at, swallow)
        run = context.store.load(run_id)
        [step_key] = run.step_states
        orphans.rescue(orphans.revive(context, run, step_key), run)
        assert lab.ended(run_id).state == "failed"
        if seen:  # Its success drops the checkpoints.
            case.mend()
            lab.resume(run_id, rerun_lost=True)
            assert lab.ended(run_id).state == "succeeded"
        cases.append((case, run_id, seen or at))
    time.sleep(LEASE / 2)  # The gap is what makes it ask.
    for case, run_id, seen in cases:
        case.open("wake")
        wait_for(lambda one=run_id: context.store.load(one).each_name(records.LATE), what="its end")
        assert visits(case) == seen
    healthy.open("wake")
    assert (lab.ended(healthy_run).state, visits(healthy)) == ("succeeded", "abcd")
