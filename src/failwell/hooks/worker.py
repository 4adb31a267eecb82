"""What runs inside a worker beside its tasks: the heartbeat and the upkeep."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from celery import bootsteps, signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.exceptions import ImproperlyConfigured
from celery.worker import state as worker_state

from failwell import points, settings
from failwell.adapters.journal import HOW_TO_TURN_ON
from failwell.context import AppContext, logger
from failwell.core.ticket import fresh
from failwell.errors import JournalUnavailable
from failwell.hooks import request
from failwell.hooks.databases import fresh_connections
from failwell.hooks.forking import ForkGuard
from failwell.hooks.handshake import Handshake
from failwell.hooks.queues import watch_queues
from failwell.maintenance import rescuer
from failwell.maintenance.heartbeat import Heartbeat
from failwell.maintenance.liveness import LivenessCheck
from failwell.maintenance.upkeep import Upkeep
from failwell.store import spool
from failwell.store.guard import Journal
from failwell.store.locate import presence


class WorkerStep(bootsteps.StartStopStep):
    name = "failwell"

    def __init__(self, worker: Any, **options: Any) -> None:
        context = AppContext.of(worker.app)
        context.worker_id = fresh()
        _check_settings(context)
        self.keeper = context.journal and Keeper(context, context.journal, worker)
        prefork = issubclass(worker.pool_cls, PreforkPool)
        context.handshake = Handshake(worker) if prefork and self.keeper else None
        watch_queues(context)

    def start(self, worker: Any) -> None:
        if self.keeper:
            self.keeper.start()
        else:
            spool.expire()  # It may have had one.
            logger.warning(
                "failwell has no journal, so report, resume, cancel, on_end, checkpoints and the "
                "ending of a dead worker's steps are off. %s",
                HOW_TO_TURN_ON,
            )

    def stop(self, worker: Any) -> None:
        """Tasks may still be running. The keeper stops with ``worker_shutdown``, after them."""

    def terminate(self, worker: Any) -> None:
        """A cold shutdown sends no such signal, and a worker inside a test outlives it."""
        if self.keeper and not worker_state.active_requests:
            self.keeper.stop(worker, cold=True)


class ConsumerStep(bootsteps.StartStopStep):
    """Celery has no signal for a message that it cannot decode."""

    name = "failwell.consumer"

    def __init__(self, consumer: Any, **options: Any) -> None:
        context = AppContext.of(consumer.app)
        for name in ("on_unknown_task", "on_invalid_task", "on_decode_error"):
            setattr(consumer, name, _ending_the_step(context, getattr(consumer, name)))


def _ending_the_step(context: AppContext, discard: Callable[..., None]) -> Callable[..., None]:
    def handle(*args: Any) -> None:
        message, error = args[-2:]
        try:
            # First, because the broker forgets the message once Celery has discarded it.
            with fresh_connections():
                request.undeliverable(context, message, error)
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


def _slots(worker: Any) -> int:
    """How many tasks may each want a database connection at once."""
    most = int(getattr(worker, "max_concurrency", None) or worker.concurrency)
    return min(most, 32) if worker.pool_cls.is_green else most


class Keeper:
    """A thread for each chore, so that a slow errback or connection never delays a beat."""

    def __init__(self, context: AppContext, journal: Journal, worker: Any) -> None:
        self.context, self.journal, self.worker = context, journal, worker
        about = {"name": worker.hostname, "version": version("failwell"), "presence": True}
        self.heartbeat = Heartbeat(
            journal.location, context.namespace, context.worker_id, about, context.settings.lease
        )
        self.presence = presence(
            journal.location, journal.store, context.namespace, context.worker_id
        )
        self.stopping, self.present = threading.Event(), threading.Event()
        self.forks = ForkGuard()
        self.healthy_since: float | None = None
        self.beaten = 0.0
        self.helper: Any = None
        self.pid = os.getpid()
        self.threads = [
            threading.Thread(target=work, name=f"failwell{work.__name__}", daemon=True)
            for work in (self._beat, self._tend, self._stay_present)
        ]

    def start(self) -> None:
        logger.info("failwell keeps its journal at %s", self.journal.location.label)
        self.heartbeat.about["slots"] = _slots(self.worker)
        self._beat_once()
        if issubclass(self.worker.pool_cls, PreforkPool):
            # After the first beat, so that it comes before the SQLite journal's own guard.
            self.forks.arm()
        else:
            try:
                self.helper = self.heartbeat.spawn_helper()
            except Exception as error:
                logger.warning(
                    "failwell could not start its heartbeat process (%s). A task that keeps this "
                    "worker busy for longer than failwell_lease may be declared lost.",
                    error,
                )
        for thread in self.threads:
            thread.start()
        if not self.journal.down:
            self.present.wait(
                self.heartbeat.lease
            )  # Before it takes a step that it could die with.
        signals.worker_shutdown.connect(self.stop, weak=False)

    def _beat_once(self) -> None:
        started = time.monotonic()
        if not self.journal.ask(self.heartbeat.beat, probe=True):
            self.healthy_since = None
        elif self.healthy_since is None or started - self.beaten > self.heartbeat.lease * 2 / 3:
            self.healthy_since = started
        self.beaten = started

    def _beat(self) -> None:
        while not self.stopping.wait(
            min(self.heartbeat.interval, 1) if self.journal.down else self.heartbeat.interval
        ):
            points.reach("before beating")
            try:
                with self.forks.beat:
                    self._beat_once()
            except Exception:
                logger.exception("failwell's heartbeat failed")

    def _stay_present(self) -> None:
        while not self.stopping.is_set():
            try:
                with suppress(JournalUnavailable):
                    self.presence.keep()
            except Exception as error:
                logger.warning("failwell cannot show that this worker is connected: %r", error)
                return
            finally:
                self.present.set()
            self.stopping.wait(self.heartbeat.interval)

    def _trusted(self) -> bool:
        since, now, lease = self.healthy_since, time.monotonic(), self.heartbeat.lease
        return since is not None and now - since >= lease and now - self.beaten < lease / 2

    def _tend(self) -> None:
        upkeep = Upkeep(self.context, LivenessCheck(self.presence, self.heartbeat.lease))
        self.context.app.set_current()
        while not self.stopping.wait(min(self.heartbeat.interval, 1)):
            if self.journal.down:
                self.healthy_since = None
                continue
            try:
                with self.forks.upkeep, fresh_connections(), self.journal.in_background():
                    self._note_prefetched()
                    upkeep.run(self._trusted, lambda: self.forks.wanted or self.stopping.is_set())
            except JournalUnavailable:
                self.healthy_since = None
            except Exception:
                logger.exception("failwell's upkeep failed")

    def _note_prefetched(self) -> None:
        """So that a report can say where they are if this worker dies."""
        with suppress(RuntimeError):  # The main thread changed the set; the next round will do.
            for waiting in list(worker_state.reserved_requests):
                if (
                    getattr(waiting, "failwell_context", None) is self.context
                    and not waiting.time_start
                ):
                    age = time.monotonic() - waiting.failwell_received
                    if not waiting.failwell_noted and age > self.heartbeat.interval / 10:
                        waiting.failwell_note()

    def stop(self, sender: Any, cold: bool = False, **_: Any) -> None:
        if sender is not self.worker or os.getpid() != self.pid or self.stopping.is_set():
            return
        signals.worker_shutdown.disconnect(self.stop)
        self.stopping.set()
        for thread in self.threads:
            if thread.is_alive():
                thread.join(1 if cold else self.heartbeat.lease)
        if self.helper:
            self.helper.kill()
            self.helper.communicate()
        with suppress(JournalUnavailable), self.journal.in_background():
            # An outage may have ended since the last beat, and no worker may follow on this host.
            if self.journal.down:
                self.journal.ask(lambda store: store.now(), probe=True)
            if not self.journal.down and self._replay_all():
                rescuer.release_finished(self.context)
                if not cold and not worker_state.active_requests:
                    self.heartbeat.beat(self.journal.quick, last=True)
        if not self.threads[-1].is_alive():
            self.presence.close()

    def _replay_all(self) -> bool:
        deadline = time.monotonic() + self.heartbeat.lease
        while not self.journal.replay():
            if time.monotonic() > deadline:
                return False
        return True
