"""Steps that end while they wait in a worker: for a process, an ETA or a rate limit."""

import pytest
from celery import group
from celery.exceptions import TaskRevokedError

from lab import Lab
from support import wait_for

pytestmark = pytest.mark.worker

LIMITED = {"task_annotations": {"lab.unsaved": {"rate_limit": "1/h"}}}


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis"), worker_prefetch_multiplier=700) as lab:
        lab.main = lab.worker(concurrency=1, args=["-Q", "celery"], settings=LIMITED)
        yield lab


def ask(lab, question):
    return getattr(lab.app.control.inspect([lab.main.name]), question)()[lab.main.name]


def test_hundreds_of_steps_may_be_discarded_behind_one_process(lab):
    """Revoked, which takes the same path as an expiry, and needs no wait."""
    case = lab.case()
    case.step("busy", gate="go").delay()
    case.wait_started("busy")
    sent = [step.delay() for step in case.steps(map(str, range(600)))]
    wait_for(lambda: f"{sent[-1].id}] received" in lab.main.log())
    lab.app.control.revoke([one.id for one in sent], reply=True, limit=1, timeout=60)
    case.open()
    wait_for(lambda: lab.main.log().count("Discarding") == 600 or "Recursion" in lab.main.log())
    assert "Recursion" not in lab.main.log()
    assert case.step("next").delay().get(timeout=30) == "next()"
    assert (lab.ended(sent[-1]).state, case.names("start")) == ("cancelled", ["busy", "next"])


@pytest.mark.parametrize("by", ["id", "stamp"])
def test_a_revoked_step_does_not_wait_for_its_eta(lab, by):
    case, room = lab.case(), ask(lab, "stats")["prefetch_count"]
    first = case.step("a").set(countdown=3600)
    first.stamp(order=case.name)
    result = (first | case.step("b")).on_error(case.errback()).delay()
    bystander = case.step("bystander").apply_async(countdown=3600)
    lab.seen(bystander)
    if by == "id":
        case.result("a").revoke()
    else:
        lab.app.control.broadcast("revoke_by_stamped_headers", {"headers": {"order": case.name}})
    with pytest.raises(TaskRevokedError):
        result.get(timeout=30)
    assert case.states(lab.ended(result)) == {"a": "cancelled", "b": "skipped"}
    assert (case.events("errback"), lab.report(bystander).state) == ([], "running")
    assert ask(lab, "stats")["prefetch_count"] == room + 1


def test_a_step_that_was_revoked_early_is_not_ended_again_at_its_eta(lab):
    case, room = lab.case(), ask(lab, "stats")["prefetch_count"]
    result = case.step("a").apply_async(countdown=2)
    lab.seen(result)
    result.revoke()
    case.step("after").apply_async(countdown=2).get(timeout=30)
    assert (ask(lab, "stats")["prefetch_count"], ask(lab, "reserved")) == (room, [])


def test_a_revoke_outlasts_the_workers_that_heard_it_but_not_a_resume(lab):
    case = lab.case()
    result = case.step("a").apply_async(queue=case.name, countdown=0.1)
    result.revoke()
    wait_for(lambda: result.id in ask(lab, "revoked"))
    with lab.worker(pool="solo", args=["-Q", case.name]):
        assert (lab.ended(result).state, case.names("start")) == ("cancelled", [])
        assert lab.resume(result).get(timeout=30) == "a()"


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_cancelled_steps_take_nothing_from_a_rate_limit(lab, pool):
    case = lab.case()
    own = {"pool": pool, "args": ["-Q", pool], "settings": LIMITED}
    worker = lab.main if pool == "prefork" else lab.worker(**own)
    options = {"queue": "celery" if pool == "prefork" else pool}
    # The one token of this hour is the first member's, which is refused like the others.
    members = group(case.step(str(number), task="unsaved") for number in range(12))
    lab.cancel(members.freeze().id)
    result = members.apply_async(**options)
    for name in ("next", "too soon"):
        case.step(name, task="unsaved").apply_async(**options)
    case.wait("done")
    assert lab.ended(result).counts == {"cancelled": 12}
    case.step("unlimited").apply_async(**options).get(timeout=30)
    assert case.names("start") == ["next", "unlimited"]
    if worker is not lab.main:
        worker.kill()


def test_cancelled_steps_that_wait_for_a_token_hold_up_no_other_task(lab):
    case = lab.case()
    limit = {"task_annotations": {"lab.step": {"rate_limit": "1/h"}}}
    own = limit | {"worker_prefetch_multiplier": 4}
    with lab.worker(pool="threads", concurrency=1, args=["-Q", case.name], settings=own) as worker:
        result = group(case.steps(map(str, range(12)))).apply_async(queue=case.name)
        case.wait("done")
        wait_for(lambda: f"{case.id('4')}] received" in worker.log())
        lab.cancel(result)
        case.step("too soon").apply_async(queue=case.name)
        case.step("unlimited", task="unsaved").apply_async(queue=case.name).get(timeout=30)
        assert case.names("start") == ["0", "unlimited"]
