"""A soft time limit that falls due while a failure is being passed on."""

import pytest
from celery import chord

from lab import Lab

pytestmark = pytest.mark.worker


def test_it_costs_no_errback_and_no_result(servers):
    with Lab(*servers("redis")) as lab:
        # One process, so that the members end in their order.
        lab.worker(concurrency=1, settings={"lab_mishap": "run_out_of_time_passing_failures_on"})
        for shape in (
            lambda bad, good, last: good | bad | last,
            lambda bad, good, last: chord([good, bad], last),
            lambda bad, good, last: chord([bad, good], last),
        ):
            case = lab.case()
            workflow = shape(case.step("X", "exception"), *case.steps("ab"))
            run = lab.ended(workflow.on_error(case.errback()).delay())
            assert case.states(run) == {"X": "failed", "a": "succeeded", "b": "skipped"}
            assert (len(case.events("errback")), case.result("b").state) == (1, "FAILURE")


@pytest.mark.expects_log("Errback lab.errback raised")
def test_it_still_ends_an_errback_that_hangs(servers):
    with Lab(*servers("redis")) as lab:
        worker = lab.worker(settings={"lab_mishap": "run_out_of_patience_with_errbacks"})
        case = lab.case()
        result = case.step("X", "exception").on_error(case.errback(gate="never")).delay()
        case.wait("errback")
        lab.diary.set("errback", "begun")
        assert lab.ended(result).cause.error.type == "Boom"
        assert "SoftTimeLimitExceeded" in worker.log()
