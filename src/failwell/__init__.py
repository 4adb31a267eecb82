"""failwell makes Celery fail well: every workflow ends, says why, and can go on from there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from failwell.api import cancel, forget, report, resume, roll_back, runs, start
    from failwell.core.marks import allow_failure, on_end, undoable
    from failwell.core.report.run import Run, Step
    from failwell.errors import (
        Cancelled,
        CannotResume,
        DeadlineExceeded,
        FailwellError,
        JournalUnavailable,
        Stop,
        Stopped,
        TaskExited,
        TaskFailed,
        TooManyFailures,
        UnknownRun,
    )
    from failwell.hooks.install import install
    from failwell.loops.loop import each

__all__ = [
    "Cancelled",
    "CannotResume",
    "DeadlineExceeded",
    "FailwellError",
    "JournalUnavailable",
    "Run",
    "Step",
    "Stop",
    "Stopped",
    "TaskExited",
    "TaskFailed",
    "TooManyFailures",
    "UnknownRun",
    "allow_failure",
    "cancel",
    "each",
    "forget",
    "install",
    "on_end",
    "report",
    "resume",
    "roll_back",
    "runs",
    "start",
    "undoable",
]

# Names load on first use, because every `celery` command and every pytest run imports this
# package through its entry points.
_HOMES = {
    "each": "loops.loop",
    "install": "hooks.install",
    **dict.fromkeys(("cancel", "forget", "report", "resume", "roll_back", "runs", "start"), "api"),
    **dict.fromkeys(("allow_failure", "on_end", "undoable"), "core.marks"),
    **dict.fromkeys(("Run", "Step"), "core.report.run"),
}


def __getattr__(name: str) -> Any:
    if name in ("signals", "testing"):
        return import_module(f"failwell.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'failwell' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"failwell.{_HOMES.get(name, 'errors')}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
