"""What every result backend does differently with failwell: above all, how it stores an error."""

import json
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import EXCEPTION_ABLE_CODECS
from celery.exceptions import ChordError, TaskRevokedError
from celery.utils.serialization import ensure_serializable

from failwell.adapters import compat
from failwell.core import exceptions
from failwell.core.exceptions import EXTRA
from failwell.core.redaction.redact import Redactor
from failwell.errors import TaskFailed


class Overrides:
    """Goes between the hooks and the backend's own class."""

    app: Celery
    serializer: str
    failwell_base: type

    # The hooks provide these.
    failwell_redactor: Callable[[], Redactor]
    failwell_contained: Callable[[str, str, str], AbstractContextManager[None, bool]]
    failwell_call_errbacks: Callable[[Context, BaseException, str | None], None]
    failwell_in_step: Callable[[], bool]
    failwell_is_redo: Callable[[str], bool]
    failwell_leads_into: Callable[[str], bool]
    failwell_join: Callable[[], tuple[str, Any] | None]
    failwell_is_joining: Callable[[str], bool]
    failwell_longest_wait: Callable[[], int]

    def __reduce__(self, *args: Any, **kwargs: Any) -> Any:
        """Pickles as the plain backend, which a process without failwell can load."""
        load, (_, *rest) = super().__reduce__(*args, **kwargs)  # type: ignore[str-unpack]
        return load, (self.failwell_base, *rest)

    def _call_task_errbacks(self, request: Context, exc: BaseException, traceback: Any) -> None:
        self.failwell_call_errbacks(request, exc, traceback)

    if not compat.IGNORES_BY_CALL:

        def store_result(self, task_id: str, result: Any, *args: Any, **kwargs: Any) -> Any:
            """A redo asks that its result be ignored, which this Celery does not hear."""
            if self.failwell_is_redo(task_id):
                return result
            return super().store_result(task_id, result, *args, **kwargs)  # type: ignore[misc]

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
        with self.failwell_contained("keep the attributes of", "exception", type(exc).__name__):
            return self._failwell_prepare(exc, serializer, prepare)
        return prepare(exc, serializer)

    def _failwell_prepare(self, exc: BaseException, serializer: str | None, prepare: Any) -> Any:
        redactor = self.failwell_redactor()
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
