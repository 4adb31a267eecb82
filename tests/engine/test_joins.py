"""A chord joins, or fails with its errback, whatever goes away while it waits."""

import pytest
from celery import chord, group

from lab import Lab
from support import wait_for

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def counting(servers):
    with Lab(*servers("redis"), failwell_lease="1s", result_expires=2) as lab:
        lab.worker(pool="threads", concurrency=6, args=["-Q", "celery"])
        yield lab


@pytest.fixture(scope="module")
def polling(servers):
    with Lab(*servers("sqlite"), failwell_lease="1s", result_expires=2) as lab:
        lab.worker(pool="threads", concurrency=6, args=["-Q", "celery"])
        yield lab


def body_got(case):
    """From the diary, since a result here expires too soon to count on."""
    wait_for(lambda: "b" in case.names("start") or case.events("errback"), what="the join")
    return [start["inputs"] for start in case.events("start") if start["name"] == "b"]


@pytest.mark.parametrize("kind", ["counting", "polling"])
def test_it_joins_though_a_member_takes_longer_than_result_expires(request, kind):
    lab = request.getfixturevalue(kind)
    flat, nested, lone = lab.case(), lab.case(), lab.case()
    inner = nested.step("s") | group(nested.steps("tu"))
    for case, quick in ((flat, flat.step("t")), (nested, inner)):
        header = [quick, case.step("slow", gate="go")]
        chord(header, case.step("b")).on_error(case.errback()).delay()
    flat.wait("after_return")
    nested.wait("after_return", 3)
    lone.step("a").delay()
    lone.wait("after_return")

    def has_expired():
        lab.app.tasks["celery.backend_cleanup"]()
        return lone.result("a").state == "PENDING"

    wait_for(has_expired)
    flat.open()
    nested.open()
    assert body_got(flat) == [[["t()", "slow()"]]]
    assert body_got(nested) == [[[["t(s())", "u(s())"], "slow()"]]]
