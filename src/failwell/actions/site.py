"""What failwell knows about one app in this process."""

import itertools
import logging
from functools import cached_property
from typing import Any

from kombu.serialization import prepare_accept_content

from failwell import compat
from failwell.errors import JournalUnavailable
from failwell.journal.guarded import Journal
from failwell.journal.locate import HOW_TO_TURN_ON, locate, namespace
from failwell.journal.store import Store, Stranded
from failwell.model.ticket import fresh
from failwell.settings import Settings, exception_classes, read

logger = logging.getLogger("failwell")

_FROM_SETTINGS = ("settings", "namespace", "journal", "accept", "lease")


class Site:
    """Reads nothing until it is asked to, because Django configures the app after ``install``."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.installed = False
        #: Names this start of this worker. Its pool processes inherit it.
        self.boot = fresh()
        #: Set by the worker: a pool of other processes runs the tasks.
        self.handshake: Any = None
        #: The chords whose plans this process has already written.
        self.planned: set[tuple[str, str]] = set()
        #: Tokens that the reaper may have taken, with no answer to say so.
        self.unanswered: set[Stranded] = set()
        #: The tasks with ``resumable=False``.
        self.unsaved_tasks: set[str] = set()
        self._deliveries = itertools.count()
        compat.on_conf_update(app, self.reconfigure)

    @classmethod
    def of(cls, app: Any) -> "Site":
        site: Site | None = getattr(app, "failwell_site", None)
        if site is None:
            site = app.failwell_site = cls(app)
        return site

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
    def journal(self) -> Journal | None:
        location = locate(self.app, self.settings)
        return Journal(location, self.namespace) if location else None

    @property
    def store(self) -> Store:
        """The journal for somebody who asked for it, and so wants to hear if there is none."""
        if self.journal is None:
            raise JournalUnavailable(f"The app {self.app.main!r} has no journal. {HOW_TO_TURN_ON}")
        return self.journal.store

    def stop_on(self, task: Any) -> tuple[type[BaseException], ...]:
        own = exception_classes(getattr(task, "stop_on", ()))
        return own + (read(self.app.conf, "stop_on") or ())

    def task(self, name: str) -> Any:
        return compat.registry(self.app).get(name)

    def new_holder(self) -> str:
        """Names one delivery to this worker."""
        return f"{self.boot}.{next(self._deliveries)}"

    @staticmethod
    def passing_holder() -> str:
        """Holds a token for a moment, with no heartbeat: its lease runs out if it dies."""
        return f"{fresh()}.0"
