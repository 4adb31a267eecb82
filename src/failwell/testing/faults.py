"""What a test has arranged to go wrong, and the calls that it can see."""

import difflib
import enum
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery import Task


@dataclass(frozen=True)
class Call:
    """One start of a task."""

    task: str
    #: ``None`` for an errback that Celery calls on the spot, with no message.
    id: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: By the worker's clock, which jumps over countdowns.
    at: datetime
    retries: int = 0
    queue: str | None = None


class Blow(enum.Enum):
    """An ending that comes from outside the task."""

    EXPIRY = enum.auto()
    TIME_LIMIT = enum.auto()
    TERMINATION = enum.auto()
    LOST_PROCESS = enum.auto()
    LOST_WORKER = enum.auto()


Effect = Blow | BaseException | type[BaseException]
When = Callable[[Call], object] | None


@dataclass
class _Fault:
    task: str
    effect: Effect
    when: When
    #: ``None`` for always.
    left: int | None


class Faults:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._faults: list[_Fault] = []

    def add(self, task: Any, effect: Effect, times: int, always: bool, when: When) -> None:
        if type(times) is not int or times < 1:
            raise ValueError(f"times is {times!r}. Pass a whole number from 1, or always=True.")
        if when is not None and not callable(when):
            raise TypeError("when must be a function of the call: lambda call: call.args == (1,).")
        self._faults.append(_Fault(self._name(task), effect, when, None if always else times))

    def remove(self, task: Any = None) -> None:
        name = None if task is None else self._name(task)
        self._faults = [fault for fault in self._faults if name not in (None, fault.task)]

    def take(self, call: Call, queued: bool) -> Effect | None:
        """The first fault that fits. Only an expiry strikes a call that is still ``queued``."""
        for fault in self._faults:
            if fault.task == call.task and fault.left != 0:
                if (fault.effect is Blow.EXPIRY) == queued and (not fault.when or fault.when(call)):
                    fault.left = fault.left and fault.left - 1
                    return fault.effect
        return None

    def _name(self, task: Any) -> str:
        name = task.name if isinstance(task, Task) else task
        if not isinstance(name, str):
            raise TypeError(
                f"Pass a task or its name, not a {type(task).__name__}. To choose among its "
                "calls, add when=lambda call: ..."
            )
        if name not in self._app.tasks:
            known = [one for one in self._app.tasks if one.endswith(f".{name}")]
            close = known or difflib.get_close_matches(name, list(self._app.tasks), 1)
            hint = f"Did you mean {close[0]!r}?" if close else "Import its module first."
            raise ValueError(f"The app {self._app.main!r} has no task {name!r}. {hint}")
        return name
