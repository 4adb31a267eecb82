"""What runs inside a worker beside its tasks: the heartbeat, its presence and the upkeep."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from subprocess import Popen

from failwell import points
from failwell.adapters.brokers import broker_on
from failwell.adapters.transactions import fresh_connections
from failwell.context import AppContext, logger
from failwell.engine.containment import Contained
from failwell.errors import JournalUnavailable
from failwell.maintenance import rescuer
from failwell.maintenance.forking import ForkGuard
from failwell.maintenance.heartbeat import Heartbeat
from failwell.maintenance.liveness import LivenessCheck
from failwell.maintenance.redelivery import Redelivery
from failwell.maintenance.upkeep import Upkeep
from failwell.store.guard import Journal
from failwell.store.locate import presence, server_of
from failwell.store.presence import Presence


class Keeper:
    """A thread for each chore, so that a slow errback or connection never delays a beat."""

    def __init__(
        self,
        context: AppContext,
        journal: Journal,
        hostname: str,
        note_prefetched: Callable[[float], None],
        queues: Callable[[], dict[str, int]],
    ) -> None:
        """``note_prefetched`` records the messages that have waited here for so many seconds."""
        self.context, self.journal, self._note_prefetched = context, journal, note_prefetched
        self._queues = queues
        about = {"name": hostname, "version": version("failwell"), "presence": True}
        about["keys"] = " ".join(context.payloads.fingerprints)
        self.heartbeat = Heartbeat(
            journal.location, context.namespace, context.worker.id, about, context.settings.lease
        )
        self.presence = presence(
            journal.location, journal.store, context.namespace, context.worker.id
        )
        self.unacked = None
        with (
            Contained("find the broker of", "worker", hostname),
            context.app.connection_for_read() as connection,
        ):
            self.unacked = broker_on(connection).unacked(context.namespace, context.worker.id)
        #: The journal's comes first. The last is the broker's, which may be the same.
        self.presences = [self.presence]
        if self.unacked and server_of(broker := self.unacked.location) != server_of(
            journal.location
        ):
            self.presences += [
                presence(broker, journal.store, context.namespace, context.worker.id)
            ]
        self.stopping, self.present = threading.Event(), threading.Event()
        self.forks = ForkGuard()
        self.healthy_since: float | None = None
        self.beaten = 0.0
        #: In seconds: between two rounds of upkeep.
        self._rest = min(self.heartbeat.interval, 1)
        #: When it last began to record its prefetched messages, and got through them.
        self._noted = time.monotonic()
        self.helper: Popen[bytes] | None = None
        self.pid = os.getpid()
        self.threads = [
            threading.Thread(target=work, name=f"failwell{work.__name__}", daemon=True)
            for work in (self._beat, self._tend)
        ]
        self.threads += [
            threading.Thread(target=self._stay_present, args=[one], name="failwell", daemon=True)
            for one in self.presences
        ]

    def start(self, slots: int, forks: bool, deaf_at: int) -> None:
        logger.info("failwell keeps its journal at %s", self.journal.location.label)
        self.heartbeat.about.update(slots=slots, deaf_at=deaf_at)
        self._beat_once()
        if forks:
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
            # Before it takes a step that it could die with.
            self.present.wait(self.heartbeat.lease)

    def _beat_once(self) -> None:
        started = time.monotonic()
        due = self._noted + max(self.context.settings.stalled_after / 2, 2 * self._rest)
        news: dict[str, object] = {"first_held": self.context.worker.first_held, "behind_at": due}
        with suppress(RuntimeError):  # The main thread changed them; the next beat will do.
            news["queues"] = self._queues()
        self.heartbeat.note(news, self.helper)
        if not self.journal.ask(self.heartbeat.beat, probe=True):
            self.healthy_since = None
        elif self.healthy_since is None or started - self.beaten > self.heartbeat.lease * 2 / 3:
            self.healthy_since = started
        self.beaten = started

    def _beat(self) -> None:
        while not self.stopping.wait(self._rest if self.journal.down else self.heartbeat.interval):
            points.reach("before beating")
            try:
                with self.forks.beat:
                    self._beat_once()
            except Exception:
                logger.exception("failwell's heartbeat failed")

    def _stay_present(self, presence: Presence) -> None:
        while not self.stopping.is_set():
            try:
                with suppress(JournalUnavailable):
                    presence.keep()
            except Exception as error:
                logger.warning("failwell cannot show that this worker is connected: %r", error)
                return
            finally:
                if presence is self.presence:
                    self.present.set()
            self.stopping.wait(self.heartbeat.interval)

    def _trusted(self) -> bool:
        since, now, lease = self.healthy_since, time.monotonic(), self.heartbeat.lease
        return since is not None and now - since >= lease and now - self.beaten < lease / 2

    def _stretch(self) -> float | None:
        return self.healthy_since if self._trusted() else None

    def _must_pause(self) -> bool:
        return self.forks.wanted or self.stopping.is_set()

    def _liveness(self) -> LivenessCheck:
        return LivenessCheck(self.journal.store, self.presence, self.heartbeat.lease, self._stretch)

    def _tend(self) -> None:
        upkeep = Upkeep(self.context, self._liveness(), lambda: [*self._queues()])
        redelivery = self.unacked and Redelivery(
            self.context, self.unacked, self._liveness(), self.presences[-1]
        )
        self.context.app.set_current()
        while not self.stopping.wait(self._rest):
            if self.journal.down:
                self.healthy_since = None
                continue
            try:
                with self.forks.upkeep, fresh_connections(), self.journal.in_background():
                    began = time.monotonic()
                    self._note_prefetched(self.heartbeat.interval / 10)
                    self._noted = began
                    upkeep.run(self._trusted, self._must_pause)
                    if redelivery and self.journal.replay(self._must_pause):
                        redelivery.run(self._trusted, self._must_pause)
            except JournalUnavailable:
                self.healthy_since = None
            except Exception:
                logger.exception("failwell's upkeep failed")

    def stop(self, is_busy: Callable[[], bool], cold: bool = False) -> None:
        if os.getpid() != self.pid or self.stopping.is_set():
            return
        self.stopping.set()
        for thread in self.threads:
            if thread.is_alive():
                thread.join(1 if cold else self.heartbeat.lease)
        if self.helper:
            self.helper.kill()
            self.helper.communicate()
        with suppress(JournalUnavailable), self.journal.in_background():
            # An outage may have ended since the last beat, and no worker may follow on this host.
            self.journal.recheck()
            if not self.journal.down and self._replay_all():
                rescuer.release_finished(self.context)
                if not cold and not is_busy():
                    self.heartbeat.beat(self.journal.quick, last=True)
        for thread, one in zip(self.threads[2:], self.presences, strict=True):
            if not thread.is_alive():
                one.close()
        if self.unacked:
            self.unacked.close()

    def _replay_all(self) -> bool:
        deadline = time.monotonic() + self.heartbeat.lease
        while not self.journal.replay():
            if time.monotonic() > deadline:
                return False
        return True
