"""A step may end between the sweeper's read of its run and that of the result backend."""

import pytest

import failwell
from failwell.engine import finding
from failwell.maintenance import sweeper
from lab import Lab

pytestmark = pytest.mark.worker


@pytest.mark.parametrize("setup", ["redis", "sqlite"])
def test_a_guess_does_not_replace_what_a_worker_has_since_recorded(servers, setup):
    with Lab(*servers(setup)) as lab:
        case, context = lab.case(), lab.app.failwell_context
        steps = [case.step("a"), case.step("X", task="unknown")]
        results = [failwell.start(step, key=step.id, app=lab.app) for step in steps]
        queued = [finding.find(context.store, step.id) for step in steps]
        lab.worker(pool="solo")
        ended = [lab.ended(result) for result in results]
        assert [(run.state, run.gaps) for run in ended] == [("succeeded", False), ("failed", False)]

        for record in queued:
            assert sweeper._look_for_results(context, context.store, record)

        assert [lab.report(result) for result in results] == ended
