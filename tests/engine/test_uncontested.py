"""A step asks the journal before it succeeds only if somebody may have taken it meanwhile."""

import time

import pytest

import failwell
from failwell.core import ticket as tickets
from failwell.engine import arrival
from failwell.engine.step.attempt import QUICK_STEP
from lab import Lab
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def lab(servers):
    # No step here outlasts a quarter of this lease, however busy the machine is.
    with Lab(*servers("redis"), failwell_lease="10m") as lab:
        lab.main = lab.worker()
        yield lab


def let_finish_slowly(case):
    case.wait_started("a")
    time.sleep(2 * QUICK_STEP)
    case.open()


def writes_of(lab, result):
    assert lab.ended(result).state == "succeeded"
    store = lab.app.failwell_context.store
    return store.load(*store.find(result.id)).version


@pytest.mark.parametrize(
    ("task", "deadline", "more"), [("step", None, 0), ("late", None, 1), ("step", "1h", 1)]
)
def test_a_slow_step_makes_a_third_write_only_where_it_can_be_contested(lab, task, deadline, more):
    case = lab.case()
    result = failwell.start(case.step("a", task=task, gate="go"), deadline=deadline)
    let_finish_slowly(case)
    start, claim, close = 1, 1, 1
    assert writes_of(lab, result) == start + claim + close + more


@pytest.mark.expects_log("finished late")
def test_a_step_that_survives_its_termination_passes_nothing_on(lab):
    case = lab.case()
    result = (case.step("a", gate="go") | case.step("b")).delay()
    case.wait_started("a")
    lab.seen(result)
    lab.app.control.revoke(case.id("a"), terminate=True, signal="SIGWINCH")
    assert lab.ended(result).state == "cancelled"
    let_finish_slowly(case)
    wait_for(lambda: f"{case.id('a')}] finished late" in lab.main.log())
    assert case.names("start") == ["a"]
    assert case.result("a").state == "REVOKED"


@pytest.mark.parametrize("step", "ab", ids=["replacement", "successor"])
def test_a_message_from_plain_celery_gets_the_terms_of_its_run(lab, step):
    """Or its step would not ask, and would store a success over the deadline's failure."""
    case = lab.case()
    workflow = case.step("a").set(queue="plain") | case.step("b")
    result = failwell.start(workflow, deadline="1h", resumable=False)
    request = {"id": case.id(step), "parent_id": "plain", "replaced_task_nesting": 1}
    ticket = arrival.ticket_for(lab.app.failwell_context, request)
    assert ticket.run == lab.report(result).id
    assert tickets.deadline_in(ticket.flags) > time.time() * 1000
    assert tickets.UNSAVED in ticket.flags
