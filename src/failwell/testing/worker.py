"""``Worker``: what a test sees of the test mode."""

from contextlib import ExitStack
from typing import Any, NoReturn
from weakref import WeakSet

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from failwell.adapters import compat
from failwell.testing.faults import Blow, Call, When
from failwell.testing.node import Node

_served: WeakSet[Any] = WeakSet()
_imported: WeakSet[Any] = WeakSet()


class Worker:
    """Runs an app's tasks in the test's own thread, with no server, as a real worker would::

        with Worker(app) as worker:
            worker.fail(fetch, ConnectionError("down"))
            result = (fetch.s() | store.s()).delay()
            worker.drain()

    Work counts as endless once ``limit`` messages have each sent the next.
    """

    def __init__(self, app: Celery, *, limit: int = 500) -> None:
        if not isinstance(app, Celery):
            raise TypeError(f"Worker needs your Celery app, not {type(app).__name__}.")
        if type(limit) is not int or limit < 1:
            raise ValueError(f"limit is {limit!r}. Pass a whole number from 1.")
        self.app, self._limit = compat.unproxied(app), limit
        #: Each start of a task, in order. A retry is another start.
        self.calls: list[Call] = []
        self._attached: Node | None = None
        self._stack = ExitStack()

    def __enter__(self) -> "Worker":
        app = self.app
        if app in _served:
            raise RuntimeError(f"The app {app.main!r} already has a test worker. Use that one.")
        if app not in _imported:
            # Once, because under Django this also runs the system checks.
            app.loader.import_default_modules()
            _imported.add(app)
        app.finalize()
        node = Node(app, self._limit)
        self._stack.enter_context(node.attached())
        self._attached, self.calls = node, node.pool.calls
        _served.add(app)
        return self

    def __exit__(self, *_: object) -> None:
        _served.discard(self.app)
        self._attached = None
        self._stack.close()

    @property
    def _node(self) -> Node:
        if self._attached is None:
            raise RuntimeError("This worker is not running. Use it in `with Worker(app) as w:`.")
        return self._attached

    # Running

    @property
    def ran(self) -> list[str]:
        """The task's name for each of ``calls``."""
        return [call.task for call in self.calls]

    def drain(self, seconds: float | None = None) -> None:
        """Runs all that is queued and all that it sends; or only what is due in ``seconds``."""
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise ValueError(f"seconds is {seconds!r}. Pass a number from 0, or nothing.")
        self._outside_a_task().agenda.run(seconds)

    def step(self) -> Call | None:
        """Runs the next task, and returns its call; ``None`` if there is no work left."""
        agenda, before = self._outside_a_task().agenda, len(self.calls)
        while len(self.calls) == before:
            if not agenda.run_next():
                return None
        return self.calls[before]

    def _outside_a_task(self) -> Node:
        if self._node.agenda.busy:
            raise RuntimeError("A task cannot run its own worker. Call this from the test.")
        return self._node

    # Faults. Each strikes the next start of the task that ``when`` accepts, in place of its body.

    def fail(
        self,
        task: Any,
        error: BaseException | type[BaseException] = RuntimeError,
        *,
        times: int = 1,
        always: bool = False,
        when: When = None,
    ) -> None:
        """Makes the task raise ``error``."""
        if not issubclass(error if isinstance(error, type) else type(error), BaseException):
            raise TypeError(f"error must be an exception, such as RuntimeError({error!r}).")
        self._node.faults.add(task, error, times, always, when)

    def time_out(
        self,
        task: Any,
        *,
        soft: bool = False,
        times: int = 1,
        always: bool = False,
        when: When = None,
    ) -> None:
        """Makes the task hit its hard time limit, or its ``soft`` one."""
        effect = SoftTimeLimitExceeded if soft else Blow.TIME_LIMIT
        self._node.faults.add(task, effect, times, always, when)

    def expire(self, task: Any, *, times: int = 1, always: bool = False, when: When = None) -> None:
        """Makes the task's message expire before it starts."""
        self._node.faults.add(task, Blow.EXPIRY, times, always, when)

    def lose(
        self,
        task: Any,
        *,
        process_only: bool = False,
        times: int = 1,
        always: bool = False,
        when: When = None,
    ) -> None:
        """Kills the worker that runs the task, or only its pool process. Another takes over."""
        blow = Blow.LOST_PROCESS if process_only else Blow.LOST_WORKER
        self._node.faults.add(task, blow, times, always, when)

    def mend(self, task: Any = None) -> None:
        """Takes back the faults of one task, or of all."""
        self._node.faults.remove(task)

    def time_out_now(self) -> NoReturn:
        """From inside a task, as a rule from a mock: it hits its hard time limit here."""
        self._node.pool.strike(Blow.TIME_LIMIT)

    def lose_now(self, *, process_only: bool = False) -> NoReturn:
        """From inside a task, as a rule from a mock: it loses its worker here."""
        self._node.pool.strike(Blow.LOST_PROCESS if process_only else Blow.LOST_WORKER)
