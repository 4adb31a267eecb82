"""The mixin for result backends, through which Celery reports most endings."""

import sys
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import ChordError, NotRegistered

from failwell.adapters import compat, pools
from failwell.adapters.results import results_in
from failwell.context import AppContext
from failwell.core.redaction.redact import Redactor
from failwell.engine import eager, errbacks
from failwell.engine.containment import Contained
from failwell.engine.joining import lasting, recount
from failwell.engine.partial import notes
from failwell.engine.step import chords, classify, retrying, succeeding
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude

#: The ``Request`` that the worker's main process is handling an event of.
in_main_process: ContextVar[Any] = ContextVar("failwell_main_request", default=None)


def adopt(context: AppContext, backend: Backend) -> Backend:
    if not isinstance(backend, BackendHooks):
        results_in(backend).attach(BackendHooks, below=Endings)
        backend.failwell_context = context
    return backend


def attempt_of(task_id: str, request: Context | None) -> Attempt | None:
    """A call with no real request, such as a revoke's broadcast, ends no attempt."""
    attempt = Attempt.current()
    if (
        attempt
        and request
        and attempt.id == str(task_id)
        and not getattr(request, "is_eager", False)
    ):
        return attempt
    return None


class Endings(Backend):
    """Goes in just above Celery's base class, so that a backend's own overrides still run."""

    failwell_context: AppContext

    def mark_as_failure(
        self,
        task_id: str,
        exc: BaseException,
        traceback: Any = None,
        request: Context | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if attempt := attempt_of(task_id, request):
            if main := in_main_process.get():
                main.failwell_failed(exc, traceback)
            else:
                conclude(attempt, classify.failed(attempt, exc, traceback))
        elif not (isinstance(exc, NotRegistered) and compat.is_unknown_task_call(request)):
            if getattr(request, "is_eager", False):
                exc = eager.original_error() or exc
            super().mark_as_failure(task_id, exc, traceback, request, *args, **kwargs)

    def mark_as_revoked(
        self,
        task_id: str,
        reason: str = "",
        request: Context | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if attempt_of(task_id, request) and (main := in_main_process.get()):
            main.failwell_revoked(reason)
        elif request or not results_in(self).read(task_id).ready:
            super().mark_as_revoked(task_id, reason, request, *args, **kwargs)

    def mark_as_retry(self, task_id: str, exc: Any, *args: Any, **kwargs: Any) -> Any:
        if retrying.is_too_late(self, task_id, exc):
            return None
        return super().mark_as_retry(task_id, exc, *args, **kwargs)

    def chord_error_from_stack(self, callback: Any, exc: BaseException | None = None) -> None:
        caught = sys.exc_info()[1]
        error = exc or caught or ChordError("the chord failed")
        if error.__cause__ is None and caught is not error:
            error.__cause__ = caught
        attempt = Attempt.current()
        with pools.holding_soft_limit(own=bool(attempt and not attempt.outside)):
            chords.fail(self.failwell_context, self, callback, error)


class BackendHooks:
    failwell_context: AppContext
    failwell_contained = Contained

    def mark_as_done(
        self,
        task_id: str,
        result: Any,
        request: Context | None = None,
        store_result: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        mark = partial(super().mark_as_done, task_id, result, request)  # type: ignore[misc]
        if (attempt := attempt_of(task_id, request)) is None:
            mark(store_result, *args, **kwargs)
            return
        if attempt.outbox.note:
            notes.store(attempt, with_result=store_result)
        if store_result and not (args or kwargs):
            succeeding.store_and_conclude(attempt, self, result, request, mark)
        else:
            succeeding.conclude_after(attempt, partial(mark, store_result, *args, **kwargs))

    def on_chord_part_return(
        self, request: Context, state: str, result: Any, *args: Any, **kwargs: Any
    ) -> Any:
        count = super().on_chord_part_return  # type: ignore[misc]
        with chords.join_of(self.failwell_context, request.group, request.chord or {}):
            if (attempt := Attempt.current()) and recount.may_have_reported(attempt):
                with Contained("look into the chord of", attempt.name, attempt.id, True):
                    if request.group and recount.settles(attempt, self, request, state, result):
                        return None
            return count(request, state, result, *args, **kwargs)

    def get_task_meta(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        meta = super().get_task_meta(task_id, *args, **kwargs)  # type: ignore[misc]
        return results_in(self).member_meta(task_id, meta) if chords.joining.get() else meta

    def cleanup(self) -> Any:
        with Contained("spare the waiting chords in", "celery.backend_cleanup", ""):
            lasting.before_cleanup(self.failwell_context, self)
        return super().cleanup()  # type: ignore[misc]

    # What the adapter's overrides call

    def failwell_join(self) -> chords.Join | None:
        return chords.joining.get()

    def failwell_is_joining(self, group: str) -> bool:
        return bool((join := chords.joining.get()) and join.group == group)

    def failwell_longest_wait(self) -> int:
        """In seconds."""
        return int(self.failwell_context.settings.keep_silent_for)

    def failwell_call_errbacks(
        self, request: Context, error: BaseException, trace: str | None
    ) -> None:
        errbacks.call(self.failwell_context, self, request, error, trace)

    def failwell_redactor(self) -> Redactor:
        if attempt := Attempt.current():
            return attempt.delivery.redactor
        return Redactor(self.failwell_context.settings.redact)

    def failwell_in_step(self) -> bool:
        return Attempt.current() is not None

    def failwell_is_redo(self, task_id: str) -> bool:
        attempt = Attempt.current()
        return bool(attempt and attempt.record.redo and attempt.id == task_id)

    def failwell_leads_into(self, group: str) -> bool:
        """Whether a step that follows the running one is a member of this chord."""
        attempt = Attempt.current()
        leaves = attempt.following().leaves if attempt else ()
        return any(leaf.chord_slot and leaf.chord_slot.group == group for leaf in leaves)
