"""``install``: attaches every hook to one app."""

import logging
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from billiard.context import get_spawning_popen
from celery import Celery

from failwell.adapters import compat
from failwell.adapters.handshake import Handshake
from failwell.adapters.mixing import mix_into
from failwell.context import AppContext
from failwell.engine.step.chords import is_quiet
from failwell.engine.stops import Halt
from failwell.hooks import backend, composing, publishing, task, tracer

_lock = threading.Lock()


def install(app: Celery) -> None:
    """Turns failwell on for an app, before or after it has tasks and settings. Safe to repeat."""
    if not isinstance(app, Celery):
        raise TypeError(f"install needs your Celery app, not {type(app).__name__}.")
    app = compat.unproxied(app)
    with _lock:
        context = AppContext.of(app)
        if context.installed:
            return
        context.note_installed()
        _once_in_this_process()
    registry = compat.registry(app)
    mix_into(registry, RegistryHooks)
    registry.failwell_context = context
    for known in list(registry.values()):
        task.adopt(context, known)
    compat.on_new_backend(app, partial(backend.adopt, context))
    compat.wrap_sender(app, partial(publishing.with_tickets, context))
    vars(app)["__reduce_ex__"] = partial(_pickled, context)
    # By name, so that a process which only publishes never imports the worker.
    app.steps["worker"].add("failwell.hooks.worker:WorkerStep")
    app.steps["consumer"].add("failwell.hooks.worker:ConsumerStep")


def _pickled(context: AppContext, protocol: int) -> tuple[Any, ...]:
    """Celery pickles an app as its settings alone, and a spawned pool process runs that copy."""
    worker = (context.worker.id, context.worker.handshake) if get_spawning_popen() else None
    return _unpickled, (*context.app.__reduce__(), worker)


def _unpickled(
    load: Callable[..., Celery], args: tuple[Any, ...], worker: tuple[str, Handshake | None] | None
) -> Celery:
    install(app := load(*args))
    if worker:
        AppContext.of(app).worker.inherit(*worker)
    return app


class RegistryHooks:
    """Every task passes through here, however it was declared."""

    failwell_context: AppContext

    def __setitem__(self, name: str, value: Any) -> None:
        task.adopt(self.failwell_context, value)
        super().__setitem__(name, value)  # type: ignore[misc]


@cache
def _once_in_this_process() -> None:
    composing.watch_canvases()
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
