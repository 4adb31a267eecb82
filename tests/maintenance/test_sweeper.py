"""A run may move on between the sweeper's read of it and the sweeper's write."""

from types import SimpleNamespace

import pytest

import failwell
from failwell.core.records import SWEEP
from failwell.engine import finding
from failwell.maintenance import sweeper
from lab import Lab
from support import wait_for
from support.journals import HOUR, claim, close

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


@pytest.mark.parametrize("setup", ["redis", "sqlite"])
def test_a_sweep_does_not_put_off_the_ending_of_a_run_whose_last_step_has_since_closed(
    servers, setup
):
    with Lab(*servers(setup), failwell_lease="1h") as lab:
        context = lab.app.failwell_context
        store = context.store
        store.claim(claim())
        meanwhile = SimpleNamespace(
            wants=lambda head: True, judge=lambda run: store.close(close(finish_by=SWEEP))
        )

        assert sweeper.sweep(context, store, store.load("run").head, True, meanwhile).open

        assert [head.id for head in wait_for(lambda: store.due(1, HOUR))] == ["run"]


def test_a_run_that_has_since_woken_is_not_failed_as_silent(servers):
    with Lab(*servers("redis")) as lab:
        context, step = lab.app.failwell_context, lab.case().step("a")
        result = failwell.start(step, key="key", app=lab.app)
        silent = finding.find(context.store, "key")
        silent.now += 30 * 24 * HOUR

        sweeper._fail_as_silent(context, silent)

        assert lab.report(result).state == "running"
