"""``install``: attaches every hook to one app."""

import logging
import sys
import threading
from functools import cache, partial
from typing import Any

from billiard.context import get_spawning_popen
from celery import Celery

from failwell import compat
from failwell.actions.chords import is_quiet
from failwell.actions.running import Halt
from failwell.actions.site import Site
from failwell.hooks import backend, publishing, task, tracer
from failwell.hooks.mixing import mix_into

_lock = threading.Lock()


def install(app: Celery) -> None:
    """Turns failwell on for an app, before or after it has tasks and settings. Safe to repeat."""
    if not isinstance(app, Celery):
        raise TypeError(f"install needs your Celery app, not {type(app).__name__}.")
    app = compat.unproxied(app)
    with _lock:
        site = Site.of(app)
        if site.installed:
            return
        site.installed = True
        _once_in_this_process()
    registry = compat.registry(app)
    mix_into(registry, RegistryHooks)
    registry.failwell_site = site
    for known in list(registry.values()):
        task.adopt(site, known)
    compat.on_new_backend(app, partial(backend.adopt, site))
    compat.wrap_sender(app, partial(publishing.with_tickets, site))
    vars(app)["__reduce_ex__"] = partial(_pickled, site)
    # By name, so that a process which only publishes never imports the worker.
    app.steps["worker"].add("failwell.hooks.worker:WorkerStep")
    app.steps["consumer"].add("failwell.hooks.worker:ConsumerStep")


def _pickled(site: Site, protocol: int) -> tuple[Any, ...]:
    """Celery pickles an app as its settings alone, and a spawned pool process runs that copy."""
    worker = (site.boot, site.handshake) if get_spawning_popen() else None
    return _unpickled, (*site.app.__reduce__(), worker)


def _unpickled(load: Any, args: Any, worker: tuple[str, Any] | None) -> Any:
    install(app := load(*args))
    if worker:
        site = Site.of(app)
        site.spawned, (site.boot, site.handshake) = True, worker
    return app


class RegistryHooks:
    """Every task passes through here, however it was declared."""

    failwell_site: Site

    def __setitem__(self, name: str, value: Any) -> None:
        task.adopt(self.failwell_site, value)
        super().__setitem__(name, value)  # type: ignore[misc]


@cache
def _once_in_this_process() -> None:
    publishing.watch_canvases()
    compat.wrap_exception_info(tracer.sparing_halts)
    # A stop costs one log line, so these drop what Celery would add to it.
    logging.getLogger("celery.app.trace").addFilter(_is_not_a_halt)
    for name in compat.CHORD_LOGGERS:
        logging.getLogger(name).addFilter(_is_not_a_stopped_chord)


def _is_not_a_halt(record: logging.LogRecord) -> bool:
    """The tracer writes its line about an ``Ignore`` while it is handling it."""
    return not (hasattr(record, "data") and isinstance(sys.exc_info()[1], Halt))


def _is_not_a_stopped_chord(record: logging.LogRecord) -> bool:
    return not (record.exc_info and is_quiet(record.exc_info[1]))
