"""Exceptions as plain data, so that ``get()`` can raise what the task raised."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import failwell
from failwell.model.redact import MASK, Redactor, shorten

#: Where the extra data sits in a stored exception. Celery ignores keys that it does not know.
EXTRA = "failwell"
MAX_ATTRIBUTE_BYTES = 4096
MAX_CAUSES = 4

_OUTSIDE_DICT = ((OSError, ("errno", "strerror", "filename", "filename2")),)


def attributes(error: BaseException, redactor: Redactor) -> dict[str, Any]:
    """An exception's plain attributes, redacted and cut to size."""
    found = dict(vars(error))
    for kind, names in _OUTSIDE_DICT:
        if isinstance(error, kind):
            found |= {name: value for name in names if (value := getattr(error, name)) is not None}
    kept = {}
    for name, value in found.items():
        if name.startswith("__") or name == EXTRA:
            continue
        with suppress(TypeError, ValueError):
            plain = MASK if redactor.is_secret(name) else redactor.plain(value)
            if isinstance(plain, str):
                kept[name] = _cut(plain)
            elif len(json.dumps(plain)) <= MAX_ATTRIBUTE_BYTES:
                kept[name] = plain
    return kept


def _cut(text: str) -> str:
    data = text.encode(errors="replace")
    if len(data) <= MAX_ATTRIBUTE_BYTES:
        return data.decode()
    return data[: MAX_ATTRIBUTE_BYTES - 3].decode(errors="ignore") + "..."


def flatten(
    error: BaseException,
    redactor: Redactor,
    basics: Callable[[BaseException], dict[str, Any]],
    depth: int = 0,
) -> dict[str, Any]:
    """Celery's record of an exception, from ``basics``, with its attributes and cause added."""
    extra: dict[str, Any] = {"attributes": attributes(error, redactor)}
    if not error.args and (text := message_of(error, MAX_ATTRIBUTE_BYTES)):
        extra["text"] = redactor.scrub(text)
    if isinstance(error.__cause__, Exception) and depth < MAX_CAUSES:
        extra["cause"] = flatten(error.__cause__, redactor, basics, depth + 1)
    return {**basics(error), EXTRA: extra}


def rebuild(
    record: Mapping[str, Any], fallback: Callable[[Mapping[str, Any]], BaseException]
) -> BaseException:
    """The exception in a record. Nothing is imported: ``fallback`` stands in for unknown types."""
    found: Any = sys.modules.get(record.get("exc_module") or "")
    for name in str(record.get("exc_type")).split("."):
        found = (
            getattr(found, name, None)
            if found is failwell
            else getattr(found, "__dict__", {}).get(name)
        )
    message = record.get("exc_message", ())
    args = tuple(message) if isinstance(message, list | tuple) else (message,)
    known = isinstance(found, type) and issubclass(found, BaseException)
    error = _instance(found, args) if known else None
    extra = record.get(EXTRA) or {}
    if error is None and known:
        # Only its own library can make one, as with Pydantic's ValidationError.
        base = next(base for base in found.__mro__ if base.__module__ == "builtins")
        namesake = type(found.__name__, (base,), {"__module__": found.__module__})
        error = _instance(namesake, args or (extra.get("text", ""),))
    if error is None:
        error = fallback(record)
    for name, value in extra.get("attributes", {}).items():
        # What __init__ made of the arguments is truer than its JSON: a tuple stays a tuple.
        if not name.startswith("__") and not _same(getattr(error, name, error), value):
            with suppress(Exception):
                setattr(error, name, value)
    if extra.get("cause"):
        error.__cause__ = rebuild(extra["cause"], fallback)
    return error


def _same(made: Any, stored: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(made)) == stored)
    except (TypeError, ValueError):
        return False


def _instance(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException | None:
    with suppress(Exception):
        error = kind(*args)
        if type(error) is kind:
            error.args = args
            return error
    # Its __init__ takes other arguments than it passes on.
    with suppress(Exception):
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = builtin.__new__(kind, *args)
        error.args = args
        return error
    return None


def message_of(error: BaseException, limit: int = 100_000) -> str:
    try:
        return shorten(str(error), limit)
    except Exception:
        return "<the exception's __str__ failed>"


def root_cause(error: BaseException, wrapper: type[BaseException]) -> BaseException:
    """What lies under any number of ``wrapper`` exceptions."""
    while isinstance(error, wrapper) and error.__cause__ is not None:
        error = error.__cause__
    return error
