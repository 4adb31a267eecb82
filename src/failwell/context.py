"""What failwell knows about one app in this process."""

import itertools
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from functools import cached_property
from weakref import WeakValueDictionary

from celery import Celery, Task
from kombu.serialization import prepare_accept_content

from failwell.adapters import compat
from failwell.adapters.handshake import CLOSED_SLOTS, Handshake
from failwell.adapters.journal import HOW_TO_TURN_ON, locate, namespace, shares_server
from failwell.core.payloads import Payloads
from failwell.core.ticket import fresh
from failwell.errors import JournalUnavailable
from failwell.settings import Settings, exception_classes, read
from failwell.store.guard import Journal
from failwell.store.interface import Orphan, Store

logger = logging.getLogger("failwell")

_FROM_SETTINGS = ("settings", "namespace", "journal", "accept", "payloads", "lease")
_NOT_A_DIGIT = re.compile(r"\D")


def delivery_of(owner: str) -> int:
    """The number that ``new_owner`` gave. Whoever takes over from an owner adds to its name."""
    return int(_NOT_A_DIGIT.split(owner.partition(".")[2], 1)[0])


class WorkerState:
    """What a worker knows of itself and its deliveries. In any other process it stays empty."""

    def __init__(self) -> None:
        #: Names this start of this worker. Its pool processes inherit it.
        self.id = fresh()
        #: Only where a pool of other processes runs the tasks.
        self.handshake: Handshake | None = None
        #: This is a spawned pool process, with a copy of the app.
        self.spawned = False
        #: The queue whose message the worker is taking in just now.
        self.delivering = ""
        self._deliveries = itertools.count()
        #: No message that came before this delivery waits here any more.
        self.first_held = 0
        #: What it may still be at work on, by the number of the delivery.
        self._in_hand: WeakValueDictionary[int, object] = WeakValueDictionary()
        self._cut_off: deque[object] = deque(maxlen=10_000)
        self._succeeded: deque[int] = deque(maxlen=10_000)
        self._unanswered: set[Orphan] = set()
        #: By slot, where there is no handshake to keep them in.
        self._closed: dict[int, int] = {}

    def start(self, handshake: Handshake | None = None) -> None:
        self.id, self.handshake = fresh(), handshake

    def inherit(self, worker_id: str, handshake: Handshake | None) -> None:
        self.id, self.handshake, self.spawned = worker_id, handshake, True

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For the test worker, which may start beside a real one."""
        before = self.id, self.handshake
        try:
            yield
        finally:
            self.id, self.handshake = before

    def note_queue(self, queue: str) -> None:
        self.delivering = queue

    def note_connected(self, kept: Iterable[str]) -> None:
        """Celery drops the messages that came by an earlier connection, but for these owners'."""
        self.first_held = min(map(delivery_of, kept), default=next(self._deliveries))

    def new_owner(self, work: object) -> str:
        """Names one delivery to this worker, which is in hand for as long as ``work`` lives."""
        number = next(self._deliveries)
        self._in_hand[number] = work
        return f"{self.id}.{number}"

    def note_claimed(self, owner: str) -> None:
        """Lets the main process acknowledge the message."""
        if self.handshake:
            self.handshake.give(delivery_of(owner))

    def note_interrupted(self, owner: str) -> None:
        """Before the main process ends a step that a pool process may still be running."""
        if self.handshake:
            self.handshake.interrupt(delivery_of(owner))

    def may_be_interrupted(self, owner: str) -> bool:
        return not self.handshake or self.handshake.may_be_interrupted(delivery_of(owner))

    def note_closed(self, marks: Iterable[int]) -> None:
        """Of attempts that the journal has closed for good."""
        slots = self.handshake.closed if self.handshake else self._closed
        for mark in marks:
            slots[mark % CLOSED_SLOTS] = mark

    def knows_closed(self, mark: int) -> bool:
        slot = mark % CLOSED_SLOTS
        return mark == (self.handshake.closed[slot] if self.handshake else self._closed.get(slot))

    def put_down(self, owner: str, succeeded: bool = False) -> None:
        """It has ended, so a step that it still holds shows that its close was lost."""
        number = delivery_of(owner)
        if succeeded:
            self._succeeded.append(number)
        self._in_hand.pop(number, None)

    def keep_in_hand(self, work: object) -> None:
        """It was cut off with no ending, so it stays in hand until the worker goes."""
        self._cut_off.append(work)

    def has_in_hand(self, owner: str) -> bool:
        return delivery_of(owner) in self._in_hand

    def has_succeeded(self, owner: str) -> bool:
        """Whether it is among the latest deliveries that the pool reported as succeeded."""
        return delivery_of(owner) in self._succeeded

    @property
    def unanswered(self) -> Set[Orphan]:
        """The steps that this worker may have taken over, and then got no answer about."""
        return self._unanswered

    def note_asked(self, orphan: Orphan) -> None:
        self._unanswered.add(orphan)

    def note_answered(self, orphan: Orphan) -> None:
        self._unanswered.discard(orphan)


class AppContext:
    """Reads nothing until it is asked to, because Django configures the app after ``install``."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.installed = False
        self.worker = WorkerState()
        #: The chords whose plans this process has already written.
        self.planned: set[tuple[str, str]] = set()
        #: The tasks with ``resumable=False``.
        self.unsaved_tasks: set[str] = set()
        compat.on_conf_update(app, self.reconfigure)

    @classmethod
    def of(cls, app: Celery) -> "AppContext":
        context: AppContext | None = getattr(app, "failwell_context", None)
        if context is None:
            context = app.failwell_context = cls(app)
        return context

    def note_installed(self) -> None:
        self.installed = True

    def reconfigure(self, *_: object, **__: object) -> None:
        """Reads the settings again when they are next needed."""
        for name in _FROM_SETTINGS:
            vars(self).pop(name, None)

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app.conf)

    @cached_property
    def namespace(self) -> str:
        return namespace(self.app, self.settings)

    @cached_property
    def lease(self) -> int:
        """In milliseconds."""
        return int(self.settings.lease * 1000)

    @cached_property
    def accept(self) -> set[str]:
        return set(prepare_accept_content(self.app.conf.accept_content))

    @cached_property
    def payloads(self) -> Payloads:
        return Payloads(self.accept, self.settings.encryption_keys)

    @cached_property
    def journal(self) -> Journal | None:
        location = locate(self.app, self.settings)
        if location is None:
            return None
        return Journal(location, self.namespace, shares_server(self.app, self.settings, location))

    @property
    def store(self) -> Store:
        """The journal for somebody who asked for it, and so wants to hear if there is none."""
        if self.journal is None:
            raise JournalUnavailable(f"The app {self.app.main!r} has no journal. {HOW_TO_TURN_ON}")
        return self.journal.store

    def stop_on(self, task: Task | None) -> tuple[type[BaseException], ...]:
        own = exception_classes(getattr(task, "stop_on", ()))
        return own + (read(self.app.conf, "stop_on") or ())

    def add_unsaved_tasks(self, names: set[str]) -> None:
        self.unsaved_tasks = self.unsaved_tasks | names  # Not in place: other threads read it.

    def task(self, name: str) -> Task | None:
        return compat.registry(self.app).get(name)

    @staticmethod
    def temporary_owner() -> str:
        """Owns a step for a moment, with no heartbeat: its lease runs out if it dies."""
        return f"{fresh()}.0"
