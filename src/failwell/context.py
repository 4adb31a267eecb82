"""What failwell knows about one app in this process."""

import itertools
import logging
import re
from collections import deque
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from kombu.serialization import prepare_accept_content

from failwell.adapters import compat
from failwell.adapters.journal import HOW_TO_TURN_ON, locate, namespace, shares_server
from failwell.core.payloads import Payloads
from failwell.core.ticket import fresh
from failwell.errors import JournalUnavailable
from failwell.settings import Settings, exception_classes, read
from failwell.store.guard import Journal
from failwell.store.interface import Orphan, Store

logger = logging.getLogger("failwell")

_FROM_SETTINGS = ("settings", "namespace", "journal", "accept", "payloads", "lease")


def delivery_of(owner: str) -> int:
    """The number that ``new_holder`` gave. Those who take over from a holder add to its name."""
    return int(re.split(r"\D", owner.partition(".")[2], maxsplit=1)[0])


class AppContext:
    """Reads nothing until it is asked to, because Django configures the app after ``install``."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.installed = False
        #: Names this start of this worker. Its pool processes inherit it.
        self.worker_id = fresh()
        #: Set by the worker: a pool of other processes runs the tasks.
        self.handshake: Any = None
        #: It is the copy of the app that a spawned pool process was given.
        self.spawned = False
        #: The queue whose message the worker is taking in just now.
        self.delivering = ""
        #: What this worker may still be at work on, by the number in its holder.
        self.in_hand: WeakValueDictionary[int, object] = WeakValueDictionary()
        #: Requests that were cut off with no ending, which stay in hand until the worker goes.
        self.cut_off: deque[object] = deque(maxlen=10_000)
        #: The latest deliveries that the pool reported as succeeded.
        self.succeeded: deque[int] = deque(maxlen=10_000)
        #: The chords whose plans this process has already written.
        self.planned: set[tuple[str, str]] = set()
        #: Tokens that the reaper may have taken, with no answer to say so.
        self.unanswered: set[Orphan] = set()
        #: The tasks with ``resumable=False``.
        self.unsaved_tasks: set[str] = set()
        self._deliveries = itertools.count()
        compat.on_conf_update(app, self.reconfigure)

    @classmethod
    def of(cls, app: Any) -> "AppContext":
        context: AppContext | None = getattr(app, "failwell_context", None)
        if context is None:
            context = app.failwell_context = cls(app)
        return context

    def reconfigure(self, *_: Any, **__: Any) -> None:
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
        return Payloads(self.accept)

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

    def stop_on(self, task: Any) -> tuple[type[BaseException], ...]:
        own = exception_classes(getattr(task, "stop_on", ()))
        return own + (read(self.app.conf, "stop_on") or ())

    def add_unsaved_tasks(self, names: set[str]) -> None:
        self.unsaved_tasks = self.unsaved_tasks | names  # Not in place: other threads read it.

    def task(self, name: str) -> Any:
        return compat.registry(self.app).get(name)

    def new_owner(self, work: object = None) -> str:
        """Names one delivery to this worker, which is in hand for as long as ``work`` lives."""
        number = next(self._deliveries)
        if work is not None:
            self.in_hand[number] = work
        return f"{self.worker_id}.{number}"

    @staticmethod
    def temporary_owner() -> str:
        """Holds a token for a moment, with no heartbeat: its lease runs out if it dies."""
        return f"{fresh()}.0"
