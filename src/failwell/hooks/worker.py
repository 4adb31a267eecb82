"""A worker's start and stop, and the messages that it throws away."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool
from celery.exceptions import ImproperlyConfigured
from celery.worker import WorkController
from celery.worker import state as worker_state
from celery.worker.consumer import Consumer

from failwell import settings
from failwell.adapters import consumer as consumers
from failwell.adapters import pools
from failwell.adapters.brokers import broker_on
from failwell.adapters.brokers.queues import watch_queues
from failwell.adapters.handshake import Handshake
from failwell.adapters.journal import HOW_TO_TURN_ON
from failwell.adapters.mixing import mix_into
from failwell.adapters.shutdown import ColdShutdown
from failwell.adapters.transactions import fresh_connections
from failwell.context import AppContext, logger
from failwell.core.ticket import Ticket
from failwell.engine import arrival
from failwell.engine.containment import Contained
from failwell.errors import JournalUnavailable
from failwell.maintenance.keeper import Keeper
from failwell.store import interface, spool
from failwell.store.guard import PATIENT, Journal
from failwell.store.locate import missing_rights

#: Of the requests that wait for a rate limit, how many are checked for a cancel in each round.
_CHECKED = 500


class WorkerStep(bootsteps.StartStopStep):
    name = "failwell"

    def __init__(self, worker: WorkController, **options: Any) -> None:
        self.worker, context = worker, AppContext.of(worker.app)
        _check_settings(context)
        self.forks, journal = issubclass(worker.pool_cls, PreforkPool), context.journal
        context.worker.start(Handshake(worker) if self.forks and journal else None)
        note = partial(_note_prefetched, context, worker)
        intake = watch_queues(context.app, context.worker.note_queue)
        self.keeper = journal and Keeper(context, journal, worker.hostname, note, intake.queues)
        self.cold_shutdown = ColdShutdown()
        worker.failwell_unacked = self.keeper and self.keeper.unacked
        broker_on(context.app.connection_for_write()).prepare_to_publish(context.app)

    def start(self, worker: WorkController) -> None:
        pools.watch(worker.pool)
        consumers.release_in_a_loop(worker)
        if self.keeper:
            self.keeper.start(_slots(worker), self.forks, _deaf_at(worker))
            signals.worker_shutdown.connect(self._stop_keeper, weak=False)
            with Contained("check the rights of", "worker", worker.hostname):
                _check_rights(self.keeper.journal)
        else:
            spool.expire()  # It may have had one.
            logger.warning(
                "failwell has no journal, so report, resume, cancel, on_end, checkpoints and the "
                "ending of a dead worker's steps are off. %s",
                HOW_TO_TURN_ON,
            )

    def register_with_event_loop(self, worker: WorkController, hub: Any) -> None:
        if not issubclass(worker.pool_cls, SoloPool):  # There, a whole task is one event.
            self.cold_shutdown.register(hub)

    def close(self, worker: WorkController) -> None:
        self.cold_shutdown.pass_on()  # A warm shutdown may have ended the loop first.

    def stop(self, worker: WorkController) -> None:
        """Tasks may still be running. The keeper stops with ``worker_shutdown``, after them."""

    def terminate(self, worker: WorkController) -> None:
        """A cold shutdown sends no such signal, and a worker inside a test outlives it."""
        if not worker_state.active_requests:
            self._stop_keeper(worker, cold=True)

    def _stop_keeper(self, sender: WorkController, cold: bool = False, **_: Any) -> None:
        if self.keeper and sender is self.worker:
            signals.worker_shutdown.disconnect(self._stop_keeper)
            self.keeper.stop(lambda: bool(worker_state.active_requests), cold)


class ConsumerStep(bootsteps.StartStopStep):
    name = "failwell.consumer"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Consumer, **options: Any) -> None:
        self.context = context = AppContext.of(consumer.app)
        self.earlier: WeakSet[Any] = WeakSet()
        mix_into(consumer, consumers.ConsumerOverrides)
        consumer.failwell_revoked = partial(_revoked, context, consumer)
        consumers.watch_revokes()
        consumer.failwell_closed = context.worker.note_closed
        consumers.watch_pings()
        # Celery has no signal for a message that it cannot decode.
        for name in ("on_unknown_task", "on_invalid_task", "on_decode_error"):
            setattr(consumer, name, _ending_the_step(context, getattr(consumer, name)))

    def start(self, consumer: Consumer) -> None:
        """After each connect, and before the first message."""
        channel, journal = consumer.task_consumer.channel, self.context.journal
        with Contained("prepare the connection of", "worker", consumer.hostname):
            consumers.after_connecting(consumer)
            kept = [one._failwell_owner for one in consumers.scheduled if one.app is consumer.app]
            self.context.worker.note_connected(kept)
            broker = broker_on(consumer.connection)
            broker.prepare_to_consume(channel)
            broker.tolerate_outages(channel, self.earlier)
            if revokes := journal and journal.ask(lambda store: store.revokes()):
                consumers.recall_revokes(revokes)
            try:
                if unacked := consumer.controller.failwell_unacked:
                    unacked.watch(channel, consumers.tags_in_hand())
            except JournalUnavailable as error:
                logger.warning(
                    "failwell cannot write to the broker (%s), so if this worker dies its messages "
                    "wait for the visibility timeout. Allow its Redis user scripts, and the keys "
                    "failwell:* and unacked.failwell.*",
                    error,
                )

    def stop(self, consumer: Consumer) -> None:
        """Also called before a reconnect, and in a cold shutdown, which wait for no task."""
        warm = consumer.blueprint.state == bootsteps.CLOSE and worker_state.should_terminate is None
        waits = worker_state.active_requests or pools.has_jobs(consumer.pool)
        if warm and waits and consumer.task_consumer:
            with Contained("hand back the last message of", "worker", consumer.hostname):
                broker_on(consumer.connection).stop_consuming(consumer.task_consumer)


def _revoked(context: AppContext, consumer: Consumer, ids: set[str]) -> None:
    """Celery would forget a revoke in a restart, and end a waiting step only at its ETA."""

    def ends(request: Any) -> bool:
        if request.id in ids or (not ids and request.stamped_headers):
            with Contained("end the revoked", request.name, request.id):
                return bool(request.revoked())
        return False

    with Contained("record the revoke on", "worker", consumer.hostname):
        if ids and (journal := context.journal):
            keep = consumers.revokes_last()
            journal.ask(lambda store: store.add_revokes([*map(interface.key, ids)], keep))
    consumers.end_early(consumer, ends)


def _ending_the_step(context: AppContext, discard: Callable[..., None]) -> Callable[..., None]:
    def handle(*args: Any) -> None:
        message, error = args[-2:]
        try:
            # First, because the broker forgets the message once Celery has discarded it.
            with fresh_connections():
                if not arrival.end_undeliverable(context, message, error):
                    message.ack()
                    return
        except Exception:
            logger.exception("Could not end the workflow of a message that cannot be run")
        discard(*args)

    return handle


def _check_settings(context: AppContext) -> None:
    """A mistake stops the worker at its start, and not at the first failure."""
    for name, task in context.app.tasks.items():
        try:
            context.stop_on(task)
        except ValueError as expected:
            raise ImproperlyConfigured(f"stop_on of {name} must be {expected}.") from None
    for key, meant in settings.unknown(context.app.conf):
        hint = f" Did you mean {meant}?" if meant else ""
        logger.warning("failwell has no setting %s, so it has no effect.%s", key, hint)
    if not broker_on(context.app.connection_for_read()).has_fanout:
        logger.warning(
            "This broker has no broadcast, so Celery's revoke, inspect and ping reach no worker. "
            "Use failwell.cancel, without terminate."
        )
    if context.app.conf.task_protocol == 1:
        logger.warning(
            "task_protocol is 1, so Celery may repeat the steps of a chain that is nested, "
            "replaces a task or follows a chord's group, and a message that cannot be decoded "
            "ends no workflow. failwell cannot mend that: set task_protocol = 2."
        )


def _check_rights(journal: Journal) -> None:
    """Of one that the journal cannot do without, the first beat has already warned."""
    if not journal.down:
        with suppress(JournalUnavailable):
            for loss, fix in missing_rights(journal.location, journal.namespace, PATIENT):
                logger.warning("%s %s", loss, fix)


def _slots(worker: WorkController) -> int:
    """How many tasks may each want a database connection at once."""
    most = int(getattr(worker, "max_concurrency", None) or worker.concurrency)
    return min(most, 32) if worker.pool_cls.is_green else most


def _deaf_at(worker: WorkController) -> int:
    """With so many tasks running, a solo or green pool holds up the reading of messages."""
    if issubclass(worker.pool_cls, SoloPool):
        return 1
    return int(worker.concurrency) if worker.pool_cls.is_green else 0


def _note_prefetched(context: AppContext, worker: WorkController, min_age: float) -> None:
    """So that they are not taken for gone, and a report can say where they are."""
    with suppress(RuntimeError):  # The main thread changed the set; the next round will do.
        buckets = getattr(worker.consumer, "task_buckets", {}).values()
        limited = [request for bucket in buckets if bucket for request, _ in bucket.contents]
        for request in [*worker_state.reserved_requests, *limited]:
            if getattr(request, "failwell_context", None) is context and not request.time_start:
                age = time.monotonic() - request.failwell_received
                if not request.failwell_noted and age > min_age:
                    request.failwell_note()
        _release_cancelled(context, worker.consumer, limited)


def _release_cancelled(context: AppContext, consumer: Consumer, limited: list[Any]) -> None:
    """Until a token came, they would fill the worker's prefetch, and keep every other task out."""
    own = [one for one in limited if getattr(one, "failwell_context", None) is context]
    runs = {one: Ticket.unpack(one._failwell_delivery[0]).run for one in own[:_CHECKED]}
    heads = context.store.heads([*{*runs.values()}]) if runs else []
    cancelled = {head.id for head in heads if head.state == "cancelled"}
    for request, run in runs.items():
        if run in cancelled:
            consumer.failwell_skip_limit(request)
