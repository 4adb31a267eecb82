"""Finds the queues that hold messages and have no consumer. It needs no run in the journal."""

from collections.abc import Iterator
from contextlib import suppress

from celery.app.routes import MapRoute

from failwell.adapters.brokers import broker_on, impatient_connection
from failwell.context import AppContext
from failwell.engine.stalls.queues import Worker
from failwell.errors import JournalUnavailable
from failwell.store.interface import STATE

#: How many running runs are asked for their queues.
_SAMPLE = 100


def unconsumed(context: AppContext, patience: float) -> dict[str, int]:
    """Each with its depth. ``patience`` is how many seconds workers have to name their queues."""
    app, names, consumed = context.app, {*_configured(context)}, set[str]()
    with suppress(JournalUnavailable):
        store = context.store
        workers = map(Worker.load, store.workers().values())
        consumed.update(queue for one in workers for queue in one.queues or ())
        runs = (store.load(head.id) for head in store.tagged([STATE + "running"], limit=_SAMPLE))
        names.update(step.destination for run in runs if run for _, step in run.open_attempts())
    with impatient_connection(app) as connection:
        broker = broker_on(connection)
        seen = {name: broker.glance(name) for name in sorted((names | broker.queues()) - {""})}
        full = {
            name: one
            for name, one in seen.items()
            if one and one.depth and not (one.consumers or one.in_flight)
        }
        unknown = {name for name, one in full.items() if one.consumers is None}
        if unknown - consumed and broker.has_fanout and app.conf.worker_enable_remote_control:
            replies = app.control.inspect(timeout=patience, connection=connection).active_queues()
            consumed.update(one["name"] for reply in (replies or {}).values() for one in reply)
        # A consumer that is no Celery worker shows only by taking messages.
        return {
            name: one.depth
            for name, one in full.items()
            if name not in unknown
            or (
                name not in consumed
                and (again := broker.glance(name))
                and again.oldest == one.oldest
            )
        }


def _configured(context: AppContext) -> Iterator[str]:
    """RabbitMQ does not list its queues."""
    amqp = context.app.amqp
    yield from amqp.queues
    routes = [one for one in amqp.routes if isinstance(one, MapRoute)]
    targets = [to for one in routes for to in (*one.map.values(), *one.patterns.values())]
    named = [to.get("queue") if isinstance(to, dict) else to for to in targets]
    named += [getattr(task, "queue", None) for task in context.app.tasks.values()]
    yield from (str(getattr(queue, "name", queue)) for queue in named if queue)
