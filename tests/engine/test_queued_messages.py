"""What the journal holds of a step that has been sent, and that no worker has taken."""

import pytest
from celery import group
from kombu import Exchange, Queue

from apps.in_memory import build
from failwell.context import AppContext
from failwell.core import records
from failwell.engine import finding
from failwell.testing import Worker

pytestmark = pytest.mark.worker


def queued(app, result):
    """The record and the saved message of each open step."""
    context = AppContext.of(app)
    run = finding.require(context, result)
    steps = [step for _, step in run.open_attempts()]
    blobs = context.store.blobs(run.head.id, [records.MESSAGE + step.step_key for step in steps])
    decode = context.payloads.decode_message
    return [(step, decode(blobs[records.MESSAGE + step.step_key])) for step in steps]


def test_a_sender_saves_what_the_worker_will_get():
    orders = Queue("orders", Exchange("shop", "topic"), routing_key="order.#")
    shop = build(task_queues=[Queue("celery"), orders])
    second = shop.add.s(2).set(queue="orders", routing_key="order.eu.new", priority=3)
    second.set(compression="gzip", headers={"tenant": "a"}, job_owner="ops")
    with Worker(shop.app) as worker:
        result = (shop.echo.s(1) | second).delay()
        worker.step()
        [(step, sent)] = queued(shop.app, result)
        worker.fail(shop.add)
        worker.drain()
        context = AppContext.of(shop.app)
        name = records.MESSAGE + step.step_key
        saved = context.store.blobs(finding.require(context, result).head.id, [name])[name]
        assert sent == context.payloads.decode_message(saved)
    assert (step.destination, sent.headers["tenant"]) == ("orders", "a")


def test_a_retry_is_saved_with_its_own_arguments_and_queue():
    shop = build()

    @shop.task(bind=True)
    def again(self, value):
        raise self.retry(args=[value + 1], queue="slow")

    with Worker(shop.app) as worker:
        result = again.delay(1)
        worker.step()
        [(step, sent)] = queued(shop.app, result)
    assert (step.destination, sent.request({"application/json"})["args"]) == ("slow", [2])


def test_arguments_that_may_be_private_are_not_saved():
    shop = build()
    private = shop.task(lambda card: None, resumable=False)
    with Worker(shop.app):
        members = private.s("card-4242"), shop.app.signature("elsewhere", ["card-4242"])
        found = queued(shop.app, group(members).delay())
    assert [step.unsaved for step, _ in found] == ["own", "own"]
    assert "card-4242" not in repr(found)
