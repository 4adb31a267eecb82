"""The mixin for result backends, through which Celery reports most endings."""

import json
import pickle
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from celery import states
from celery.backends.base import EXCEPTION_ABLE_CODECS, Backend
from celery.exceptions import ChordError, NotRegistered, TaskRevokedError
from celery.result import GroupResult
from celery.utils.serialization import ensure_serializable

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core import exceptions
from failwell.core.exceptions import EXTRA
from failwell.core.outcome import Succeeded
from failwell.core.redaction.redact import Redactor
from failwell.engine import errbacks, results
from failwell.engine.containment import Contained
from failwell.engine.step import chords, classify, retrying
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.engine.step.outbox import Phase
from failwell.errors import TaskFailed
from failwell.hooks import eager
from failwell.hooks.mixing import mix_into

#: The ``Request`` that the worker's main process is handling an event of.
in_main_process: ContextVar[Any] = ContextVar("failwell_main_request", default=None)


def adopt(context: AppContext, backend: Any) -> Any:
    if isinstance(backend, BackendHooks):
        return backend
    if compat.is_redis(backend):
        from failwell.hooks.redis_results import (
            ConsumerHooks,
            RedisHooks,  # needs redis-py
        )

        mix_into(backend, RedisHooks, Endings)
        mix_into(backend.result_consumer, ConsumerHooks)
    else:
        mix_into(backend, DjangoHooks if compat.is_django(backend) else BackendHooks, Endings)
    backend.failwell_context = context
    return backend


def attempt_of(task_id: str, request: Any) -> Attempt | None:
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
        request: Any = None,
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
        self, task_id: str, reason: str = "", request: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if attempt_of(task_id, request) and (main := in_main_process.get()):
            main.failwell_revoked(reason)
        elif request or results.meta_of(self, task_id)["status"] not in states.READY_STATES:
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
        chords.fail(self.failwell_context, self, callback, error)


class BackendHooks:
    failwell_context: AppContext
    failwell_base: Any
    serializer: str

    def __reduce__(self, *args: Any, **kwargs: Any) -> Any:
        """Pickles as the plain backend, which a process without failwell can load."""
        load, (_, *rest) = super().__reduce__(*args, **kwargs)  # type: ignore[str-unpack]
        return load, (self.failwell_base, *rest)

    # Endings

    def mark_as_done(
        self, task_id: str, result: Any, request: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        attempt = attempt_of(task_id, request)
        if attempt:
            attempt.outbox.note_dispatched()
        super().mark_as_done(task_id, result, request, *args, **kwargs)  # type: ignore[misc]
        if attempt and attempt.outbox.phase is Phase.ONWARD:
            with Contained("record the success of", attempt.name, attempt.id):
                conclude(attempt, Succeeded())

    def _call_task_errbacks(self, request: Any, exc: BaseException, traceback: Any) -> None:
        errbacks.call(self.failwell_context, self, request, exc, traceback)

    # Chords

    def on_chord_part_return(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        with chords.join_of(self.failwell_context, request.group, request.chord or {}):
            return super().on_chord_part_return(request, *args, **kwargs)  # type: ignore[misc]

    def get_task_meta(self, task_id: str, *args: Any, **kwargs: Any) -> Any:
        meta = super().get_task_meta(task_id, *args, **kwargs)  # type: ignore[misc]
        return chords.member_meta(self, task_id, meta) if chords.joining.get() else meta

    # Exceptions

    def meta_from_decoded(self, meta: dict[str, Any]) -> Any:
        if meta["status"] in states.PROPAGATE_STATES and _is_own_data(meta["result"]):
            meta["result"] = TaskFailed(meta["result"])
        return super().meta_from_decoded(meta)  # type: ignore[misc]

    def plain_exception(self, error: BaseException) -> dict[str, Any]:
        """Celery's record of an exception, in the types of JSON."""
        kind = type(error)
        args = ensure_serializable(error.args, json.dumps)
        return {"exc_type": kind.__qualname__, "exc_message": args, "exc_module": kind.__module__}

    def prepare_exception(self, exc: BaseException, serializer: str | None = None) -> Any:
        prepare = super().prepare_exception  # type: ignore[misc]
        with Contained("keep the attributes of", "exception", type(exc).__name__):
            return self._failwell_prepare(exc, serializer, prepare)
        return prepare(exc, serializer)

    def _failwell_prepare(self, exc: BaseException, serializer: str | None, prepare: Any) -> Any:
        attempt = Attempt.current()
        redactor = (
            attempt.delivery.redactor
            if attempt
            else Redactor(self.failwell_context.settings.redact)
        )
        if (serializer or self.serializer) not in EXCEPTION_ABLE_CODECS:
            return exceptions.flatten(exc, redactor, prepare)
        copy = _pickled_copy(exc)
        if copy is not None and type(exc).__module__ != "failwell":
            if exc.__cause__ is None or not isinstance(exc, ChordError):
                return exc
            vars(copy)[EXTRA] = {"cause": self.prepare_exception(exc.__cause__, serializer)}
            return copy
        # A carrier that a process without failwell, or without this class, can still unpickle.
        record = exceptions.flatten(exc, redactor, self.plain_exception)
        carrier = TaskRevokedError if isinstance(exc, TaskRevokedError) else Exception
        copy = carrier(*record["exc_message"])
        vars(copy)[EXTRA] = {"record": record}
        return copy

    def exception_to_python(self, exc: Any) -> Any:
        convert = super().exception_to_python  # type: ignore[misc]
        if exc and _is_own_data(exc):
            return TaskFailed(exc)
        if isinstance(exc, BaseException) and (extra := vars(exc).pop(EXTRA, None)):
            if "record" in extra:
                return exceptions.rebuild(extra["record"], convert)
            exc.__cause__ = self.exception_to_python(extra["cause"])
        if isinstance(exc, Mapping) and EXTRA in exc:
            return exceptions.rebuild(exc, convert)
        return convert(exc)


def _is_own_data(result: object) -> bool:
    """Whether a task stored it in place of an exception, which would make Celery's read raise."""
    record = isinstance(result, Mapping) and "exc_type" in result
    return not (record or isinstance(result, BaseException))


def _pickled_copy(error: BaseException) -> BaseException | None:
    """``None`` unless it comes back as itself."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return None
    texts = [[arg for arg in one.args if isinstance(arg, str)] for one in (error, copy)]
    return copy if type(copy) is type(error) and texts[0] == texts[1] else None


class DjangoHooks(BackendHooks):
    def apply_chord(self, header: Any, body: Any, **options: Any) -> Any:
        """It would count a group in the header as one, though each of its members reports."""
        if not isinstance(header, GroupResult):
            header = self.failwell_context.app.GroupResult(*header)
        if compat.django_counter(header.id).exists():
            return None  # The step before it is sending it again, after an outage.
        counted = {**body, "chord_size": len(list(chords.leaf_ids(header)))}
        return super().apply_chord(header, counted, **options)  # type: ignore[misc]
