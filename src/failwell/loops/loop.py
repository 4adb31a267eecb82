"""``each``: a loop in which one bad item costs one item."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import FrameType, TracebackType
from typing import Any, Generic, NoReturn, TypeVar
from uuid import UUID

from celery import current_app

from failwell.adapters import compat, sentry
from failwell.adapters.transactions import after_commit, django_connections, rollbacks, rolled_back
from failwell.context import AppContext, logger
from failwell.core import causes
from failwell.core.exceptions import message_of
from failwell.core.payloads import ItemKey
from failwell.core.redaction.redact import Redactor, one_line, shorten
from failwell.core.report.history import DAMAGE
from failwell.core.tally import CheckpointStore, Tally
from failwell.core.ticket import digest
from failwell.engine import saving, stops
from failwell.engine.containment import Contained
from failwell.engine.saving import unsaved_tasks
from failwell.engine.step.attempt import Attempt
from failwell.errors import TooManyFailures
from failwell.loops.checkpoints import Checkpoints
from failwell.loops.limit import Limit
from failwell.loops.places import place_of, plain_key
from failwell.loops.progress import Progress

T = TypeVar("T")

_FORM = "for item in each(users):\n    with item as user:\n        ..."

_innermost: ContextVar["Loop[Any] | None"] = ContextVar("failwell_loop", default=None)


def each(
    items: Iterable[T],
    key: Callable[[T], object] | None = None,
    checkpoint: bool = False,
    max_failures: float | str | None = None,
) -> "Loop[T]":
    """Loops so that an exception or a stop ends only its own item::

        for item in each(users):
            with item as user:
                sync(user)

    ``key`` names an item; by default a string, integer or UUID names itself, and any other
    its ``pk``. With ``checkpoint``, a later attempt passes over the items that are done.
    ``max_failures`` is how many failures the loop puts up with, or as a float what share.
    """
    if key is not None and not callable(key):
        raise TypeError(
            f"each's key must be a function of the item, such as lambda row: row[{key!r}]."
        )
    return Loop(items, key, checkpoint, Limit.of(max_failures), sys._getframe(1))


class Item(Generic[T]):
    """One item of a loop. Use it in a ``with`` statement."""

    __slots__ = ("_entered", "_key", "_loop", "_position", "_value")

    def __init__(self, loop: "Loop[T]", value: T, key: ItemKey | None, position: int) -> None:
        self._loop, self._value, self._key, self._position = loop, value, key, position
        self._entered = False

    def __enter__(self) -> T:
        self._entered = True
        return self._value

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return self._loop._ended(self, error)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TypeError(f"each gives the item only inside a with statement:\n{_FORM}")

    def __getitem__(self, name: object) -> NoReturn:
        self.__getattr__("value")

    def _label(self) -> str:
        return f"#{self._position}" if self._key is None else str(self._key)


class Loop(Generic[T]):
    """What ``each`` returns. Its counts are for this attempt."""

    def __init__(
        self,
        items: Iterable[T],
        key: Callable[[T], object] | None,
        checkpoint: bool,
        limit: Limit,
        caller: FrameType,
    ) -> None:
        self.succeeded = self.stopped = self.failed = 0
        #: The items that an earlier attempt had done.
        self.passed_over = 0
        #: In order. An item with no key is given by its position, as ``"#3"``.
        self.failed_keys: list[object] = []
        self._items, self._key_of, self._checkpoint, self._limit = items, key, checkpoint, limit
        self._attempt = attempt = Attempt.current()
        self._task = compat.calling_task()
        self._context = AppContext.of(
            compat.unproxied(current_app) if self._task is None else self._task.app
        )
        self._tally = attempt.tally if attempt else Tally()
        self._place = place_of(caller) if checkpoint else ""
        self._name = ""
        self._checkpoints: CheckpointStore | None = None
        self._connections: list[Any] = []
        self._rollbacks: list[dict[int, int]] = []
        self._outer: Loop[Any] | None = None
        self._item: Item[T] | None = None
        #: An item failed in a loop inside the current item, which so is not done.
        self._inner_failed = False
        self._in_a_row = 0
        #: How many of the failed items had failed before a resume too.
        self._again = 0
        self._last_error: BaseException | None = None
        self._used = False

    def __repr__(self) -> str:
        return f"<each: {self._summary()}>"

    def __iter__(self) -> Iterator[Item[T]]:
        if self._used:
            raise RuntimeError("This each(...) has already run. Call each again for another pass.")
        self._used = True
        return self._iterate()

    def _iterate(self) -> Generator[Item[T], None, None]:
        outer = _innermost.get()
        while outer and not (outer._item and outer._item._entered and outer._tally is self._tally):
            outer = outer._outer
        self._outer = outer
        done, tick = self._open_checkpoints(), self._open_progress()
        self._tally.open_loops[self._wind_up] = self._counts
        _innermost.set(self)
        try:
            for position, value in enumerate(self._items, 1):
                key = self._key(value)
                if done and key is not None and self._take(done, key):
                    self.passed_over += 1
                    self._in_a_row = 0
                    continue
                if self._attempt and not self._attempt.may_begin_item():
                    raise stops.Halt
                if self._connections:
                    self._rollbacks = [dict(rollbacks(one)) for one in self._connections]
                item = self._item = Item(self, value, key, position)
                yield item
                if not item._entered:
                    raise TypeError(f"Every item of each(...) must go through a with:\n{_FORM}")
                if self._in_a_row:
                    self._check(over=False)
                tick()
            self._check(over=True)
        finally:
            self._item = None
            if _innermost.get() is self:
                _innermost.set(outer)
            if self._tally.open_loops.pop(self._wind_up, None):
                self._wind_up()

    def _as_saved(self, key: ItemKey) -> ItemKey:
        """The keys of a task with ``resumable=False`` may be its arguments."""
        attempt = self._attempt
        if attempt and attempt.name in unsaved_tasks(
            attempt.context, attempt.delivery.ticket.flags
        ):
            return digest(attempt.id, repr(key), size=16)
        return key

    def _take(self, done: Counter[ItemKey], key: ItemKey) -> bool:
        for saved in (key, self._as_saved(key)):
            if done[saved] > 0:
                done[saved] -= 1
                return True
        return False

    def _open_checkpoints(self) -> Counter[ItemKey] | None:
        attempt, tally = self._attempt, self._tally
        if not (self._checkpoint and attempt and attempt.journal):
            return None
        around, outer = [], self._outer
        while outer and outer._item:
            around.append(outer._item._label())
            outer = outer._outer
        self._name = tally.name_loop(digest(self._place, *around))
        self._checkpoints = tally.open_checkpoints(partial(Checkpoints, attempt, attempt.journal))
        self._connections = django_connections()
        return self._checkpoints.done_before(self._name)

    def _open_progress(self) -> Callable[[], None]:
        """Returns what to call between items."""
        if (attempt := self._attempt) and attempt.journal:
            with Contained("follow the loop of", attempt.name, attempt.id):
                make = partial(Progress, attempt, attempt.journal)
                return self._tally.open_progress(make, _size(self._items)).tick
        return lambda: None

    def _key(self, value: T) -> ItemKey | None:
        key = value if self._key_of is None else self._key_of(value)
        if type(key) is int or type(key) is str:
            return key
        plain = plain_key(key, chosen=self._key_of is not None)
        if plain is None and self._checkpoint:
            raise TypeError(
                f"each(checkpoint=True) cannot name an item by a {type(key).__name__}. Pass key=, "
                "a function that gives a string, an integer, a UUID or a tuple of those."
            )
        return plain

    def _ended(self, item: Item[T], error: BaseException | None) -> bool:
        """Whether the error stops here."""
        inner_failed, self._inner_failed = self._inner_failed, False
        self._item = None
        if error is None:
            self.succeeded += 1
            self._in_a_row = 0
        elif stops.is_celerys(error) or compat.pool_told_us_to_exit():
            return False
        elif stop := stops.as_stop(self._context, self._task, error):
            self.stopped += 1
            task_id = self._task and self._task.request.id
            label = self._redactor().scrub(item._label())
            stops.log_stop(stop, self._task, task_id, self._redactor(), f"item {label} stopped")
        elif isinstance(error, Exception) and not isinstance(error, MemoryError):
            self._fail(item, error)
            return True
        else:
            return False
        if self._checkpoints and not inner_failed and item._key is not None:
            add = partial(self._checkpoints.add, self._name, self._as_saved(item._key))
            if not self._connections:
                add()
            elif not rolled_back(self._connections, self._rollbacks):
                after_commit(self._connections, add)
        return True

    def _redactor(self) -> Redactor:
        if self._attempt:
            return self._attempt.delivery.redactor
        request = vars(self._task.request) if self._task else {}
        return saving.redactor_for(self._context, self._task, request)

    def _fail(self, item: Item[T], error: Exception) -> None:
        self.failed += 1
        self._last_error = error
        self.failed_keys.append(self._own_key(item))
        labels, loop, covered = [item._label()], self._outer, self._checkpoint
        while loop:
            loop._inner_failed, covered = True, covered or loop._checkpoint
            labels += [loop._item._label()] if loop._item else []
            loop = loop._outer
        redactor, home = self._redactor(), type(self._task).__module__
        label = shorten(redactor.scrub("/".join(reversed(labels))), 200)
        if self._tally.failed_before(label, partial(_failed_before_resume, self._attempt)):
            self._again += 1
        else:
            self._in_a_row += 1
        where = causes.raised_at(error, home)
        cause = (type(error), where and (where[0].f_code, where[1]))
        first = cause not in self._tally.first_of
        self._tally.add_failure(
            label,
            cause,
            lambda: causes.describe(error, home, redactor, trace=causes.format_traceback(error)),
            checkpointed=covered,
        )
        text = shorten(redactor.scrub(message_of(error)), causes.MESSAGE_LENGTH)
        # Only the first of a cause is an error, so that alerting on errors gives one alert.
        logger.log(
            logging.ERROR if first else logging.WARNING,
            "%s item %s failed: %s: %s",
            *map(one_line, (self._who(), label, type(error).__name__, text)),
            exc_info=error if first else None,
        )
        if first:
            sentry.capture(error)

    def _own_key(self, item: Item[T]) -> object:
        """The key as the caller would write it: a UUID stays a UUID."""
        if item._key is None:
            return item._label()
        key = item._value if self._key_of is None else self._key_of(item._value)
        return key if isinstance(key, str | int | UUID | tuple) else getattr(key, "pk", key)

    def _check(self, over: bool) -> None:
        counts = self.failed - self._again, self._again, self.succeeded + self.passed_over
        if why := self._limit.exceeded(*counts, self._in_a_row, _size(self._items), over):
            last = self._last_error
            raise TooManyFailures(
                f"{why}. The last error was {type(last).__name__}: {last}"
            ) from last

    def _who(self) -> str:
        return f"Task {self._task.name}[{self._task.request.id}]" if self._task else "Loop"

    def _summary(self) -> str:
        text = f"{self.succeeded} succeeded, {self.stopped} stopped, {self.failed} failed"
        return text + (f", {self.passed_over} done before" if self.passed_over else "")

    def _counts(self) -> dict[str, int]:
        names = ("succeeded", "stopped", "failed", "passed_over")
        return {name: getattr(self, name) for name in names}

    def _wind_up(self) -> None:
        self._tally.add_counts(self._counts())
        self._last_error = None
        if self.failed or self.stopped:
            level = logging.WARNING if self.failed else logging.INFO
            logger.log(level, "%s items: %s", one_line(self._who()), self._summary())


def _failed_before_resume(attempt: Attempt | None) -> Counter[str]:
    """By their labels. A retry excuses nothing: nobody has looked at its failures."""
    found = Counter[str]()
    if attempt is None or not (ticket := attempt.delivery.ticket).resumed:
        return found
    # A resume starts the retries from 0.
    resumed_as = ticket.attempt_number - (attempt.delivery.request.get("retries") or 0)
    run = attempt.load_run() if resumed_as > 0 else None
    for one in run.attempts.values() if run else ():
        if one.step_key == ticket.step_key and one.attempt_number < resumed_as and one.loops:
            with suppress(*DAMAGE):
                found |= Counter(label for label, _ in one.loops["failed"])
    return found


def _size(items: object) -> int | None:
    """Not ``len`` of anything: that would make a queryset fetch its rows."""
    return len(items) if isinstance(items, list | tuple | range | set | frozenset | dict) else None
