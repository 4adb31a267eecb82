"""A run is cancelled, or failed from outside, while no worker takes its messages."""

import pytest
from celery import chord, group

import failwell
from apps.in_memory import build
from failwell import points
from failwell.context import AppContext
from failwell.engine import finding
from failwell.engine.stalls import halting
from failwell.testing import Worker

pytestmark = pytest.mark.worker

#: Each with the steps that run before it is halted, its value, and all the steps that it has.
SHAPES = {
    "chain": (lambda s: s.echo.s(1) | s.add.s(1) | s.add.s(1), 1, 3, 3),
    "group": (lambda s: group(s.echo.s(1) | s.add.s(1), s.echo.s(5)), 0, [2, 5], 3),
    "chord": (lambda s: chord([s.echo.s(1), s.echo.s(2)], s.total.s() | s.add.s(1)), 0, 4, 4),
    "half a chord": (lambda s: chord([s.echo.s(1), s.echo.s(2)], s.total.s()), 1, 3, 3),
    "body": (lambda s: chord([s.echo.s(1), s.echo.s(2)], s.total.s()), 2, 3, 3),
}


@pytest.fixture
def shop():
    shop = build()
    shop.total = shop.task(lambda numbers: sum(numbers, 0))
    shop.context = AppContext.of(shop.app)
    return shop


def fail(shop, result):
    halting.halt(shop.context, finding.require(shop.context, result), TimeoutError("too late"))


def errors(shop):
    return [str(one) for one in shop.seen if isinstance(one, Exception)]


@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_it_ends_at_once_and_resumes_beside_its_first_messages(shop, shape, failing):
    make, before, value, steps = SHAPES[shape]
    with Worker(shop.app) as worker:
        workflow = make(shop)
        workflow.link_error(shop.errback.s())
        result = workflow.delay()
        for _ in range(before):
            worker.step()
        fail(shop, result) if failing else failwell.cancel(result)
        assert failwell.report(result).state == ("failed" if failing else "cancelled")
        finals = getattr(result, "results", [result])
        assert {one.state for one in finals} == {"FAILURE" if failing else "REVOKED"}
        assert errors(shop) == ["too late"] * failing
        assert failwell.resume(result).get() == value
        assert len([name for name in worker.ran if name != "errback"]) == steps
        assert (failwell.report(result).state, len(errors(shop))) == ("succeeded", failing)


def test_what_a_running_step_sends_fails_in_the_same_way(shop):
    @shop.task(bind=True)
    def overrun(self):
        fail(shop, self.request.id)
        return 1

    with Worker(shop.app) as worker:
        result = (overrun.s() | shop.add.s(1)).on_error(shop.errback.s()).delay()
        worker.drain()
        with pytest.raises(TimeoutError, match="too late"):
            result.get()
        assert (failwell.report(result).state, errors(shop)) == ("failed", ["too late"])
        assert failwell.resume(result).get() == 2


def test_a_step_that_its_sender_could_not_save_is_saved_when_its_message_turns_up(shop):
    with Worker(shop.app) as worker:
        result = group(shop.app.signature("later", [1]), shop.echo.s(2)).delay()
        failwell.cancel(result)
        assert failwell.report(result).state == "cancelled"

        @shop.task
        def later(value):
            return value

        worker.drain()
        assert (failwell.report(result).state, worker.ran) == ("cancelled", [])
        assert failwell.resume(result).get() == [1, 2]


def test_the_sweeper_completes_it_if_the_halter_dies(shop):
    def die():
        raise KeyboardInterrupt

    with Worker(shop.app) as worker:
        result = (shop.echo.s(1) | shop.add.s(1)).on_error(shop.errback.s()).delay()
        worker.step()
        points.arm("after halting", die)
        with pytest.raises(KeyboardInterrupt):
            fail(shop, result)
        points.disarm("after halting")
        run = finding.require(shop.context, result)
        halting.carry_on(shop.context, run)
        assert errors(shop) == []  # It may only be slow.
        run.now += 2 * shop.context.lease
        halting.carry_on(shop.context, run)
        assert (failwell.report(result).state, errors(shop)) == ("failed", ["too late"])
