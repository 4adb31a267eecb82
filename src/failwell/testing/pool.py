"""Runs a request in the caller's thread, and tells Celery of its ending as prefork would."""

import bdb
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any, NoReturn

from billiard.einfo import ExceptionInfo
from celery.app import trace
from celery.exceptions import TaskRevokedError, Terminated, TimeLimitExceeded, WorkerLostError
from celery.result import denied_join_result

from failwell.adapters import offline
from failwell.testing.agenda import Agenda
from failwell.testing.faults import Blow, Call, Effect, Faults


@dataclass
class _Process:
    """Stands for the pool process that runs one request."""

    request: Any
    blow: Blow | None = None
    #: What the test's own tools raised in the task, which is for the test and not for Celery.
    escaped: BaseException | None = None


class Pool:
    def __init__(
        self, app: Any, agenda: Agenda, faults: Faults, on_death: Callable[[Any], None]
    ) -> None:
        self._app, self._agenda, self._faults, self._on_death = app, agenda, faults, on_death
        self.calls: list[Call] = []
        #: More than one only while a task waits for another.
        self._processes: list[_Process] = []

    def run(self, request: Any) -> None:
        if self.is_overdue(request) or self._faults.take(self._call_of(request), queued=True):
            # Celery reads it by the real clock.
            now = min(datetime.now(timezone.utc), self._agenda.now())
            request.expires = now - timedelta(seconds=1)
            request.request_dict["expires"] = request.expires.isoformat()
        self._processes.append(process := _Process(request))
        try:
            request.execute_using_pool(self)
        except TaskRevokedError:
            pass
        finally:
            self._processes.pop()
        if process.blow is Blow.LOST_WORKER:
            self._on_death(request)
        if process.escaped:
            raise process.escaped

    def is_overdue(self, request: Any) -> bool:
        return bool(request.expires and request.expires <= self._agenda.now())

    def _call_of(self, request: Any) -> Call:
        retries = request.request_dict.get("retries") or 0
        arguments = (tuple(request.args), dict(request.kwargs))
        queue = request.delivery_info["routing_key"]
        return Call(request.type, request.id, *arguments, self._agenda.now(), retries, queue)

    def strike(self, blow: Blow) -> NoReturn:
        """Ends the running task the way a signal to its process does."""
        if not self._processes:
            raise RuntimeError(
                "No task is running. Call this from inside one, as a mock's side_effect; or use "
                "lose(task) or time_out(task), which wait for the task to start."
            )
        self._processes[-1].blow = blow
        offline.tell_task_to_exit(True)
        raise SystemExit(1)

    def end_if_terminated(self) -> None:
        if self._processes and self._processes[-1].blow is Blow.TERMINATION:
            self.strike(Blow.TERMINATION)

    # What Celery calls on a pool

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        for process in self._processes:
            if process.request.worker_pid == pid:
                process.blow = Blow.TERMINATION

    def apply_async(self, target: Callable[..., Any], args: Any = (), **options: Any) -> None:
        options["accept_callback"](os.getpid() + len(self._processes) - 1, time.monotonic())
        if target is not trace.trace_task_ret:
            # From a task with its own Strategy, such as those of celery-batches.
            options["callback"](target(*args))
            return
        process = self._processes[-1]
        outcome = self._trace(process, *args)
        if process.blow is None:
            options["callback"](outcome)
        elif process.blow is Blow.TIME_LIMIT:
            options["error_callback"](_raised(TimeLimitExceeded(options["timeout"])))
            options["timeout_callback"](soft=False, timeout=options["timeout"])
        elif process.blow is Blow.TERMINATION:
            options["error_callback"](_raised(Terminated(15)))
        elif process.blow is Blow.LOST_PROCESS:
            lost = WorkerLostError("Worker exited prematurely: signal 9 (SIGKILL).")
            options["error_callback"](_raised(lost))

    def _trace(self, process: _Process, name: str, uuid: str, fields: Any, *content: Any) -> Any:
        task = process.request.task
        # Made anew, since a tracer keeps the mocks, signals and log levels of its moment.
        tracer = trace.build_tracer(name, task, self._app.loader, app=self._app)
        start = partial(self._start, process, tracer)
        try:
            with offline.traced_by(task, start), denied_join_result():
                return trace.trace_task_ret(name, uuid, dict(fields), *content, app=self._app)
        except SystemExit:
            process.blow = process.blow or Blow.LOST_PROCESS
            return None
        finally:
            offline.tell_task_to_exit(False)

    def _start(self, process: _Process, tracer: Callable[..., Any], *args: Any) -> Any:
        """Not reached for a step that is cancelled, skipped or has already run."""
        self.calls.append(call := self._call_of(process.request))
        with ExitStack() as stack:
            if (effect := self._faults.take(call, queued=False)) is not None:
                body = self._body_for(effect)
                stack.enter_context(offline.body_replaced(process.request.task, body))
            outcome = tracer(*args)
        error = outcome.info and outcome.info.retval
        for one in (error, getattr(error, "__cause__", None)):
            if isinstance(one, bdb.BdbQuit) or _is_pytests(one):
                process.escaped = one
        return outcome

    def _body_for(self, effect: Effect) -> Callable[..., NoReturn]:
        def body(*args: Any, **kwargs: Any) -> NoReturn:
            if isinstance(effect, Blow):
                self.strike(effect)
            raise effect

        return body


def _is_pytests(error: object) -> bool:
    """``pytest.fail``, ``skip`` or ``exit``, or a timeout."""
    return any(kind.__module__ == "_pytest.outcomes" for kind in type(error).__mro__)


def _raised(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()
