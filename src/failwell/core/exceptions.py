"""Exceptions as plain data, so that ``get()`` can raise what the task raised."""

import ast
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from kombu.utils import json

import failwell
from failwell.core.redaction.redact import Redactor, shorten

#: Where the extra data sits in a stored exception. Celery ignores keys that it does not know.
EXTRA = "failwell"
MAX_ATTRIBUTE_BYTES = 4096
MAX_CAUSES = 4
MAX_DEPTH = 8

#: An ``OSError`` keeps these outside its ``__dict__``.
_OF_OS_ERROR = ("errno", "strerror", "filename", "filename2")


def _attributes(error: BaseException) -> dict[str, object]:
    found = dict(vars(error))
    if isinstance(error, OSError):
        found |= {name: one for name in _OF_OS_ERROR if (one := getattr(error, name)) is not None}
    return {k: v for k, v in found.items() if not k.startswith("__") and k != EXTRA}


def _is_literal(value: Any, depth: int = 0) -> bool:
    """Whether its repr makes it again. A subclass, such as an enum, would come back as its base."""
    kind = type(value)
    if kind in (list, tuple, set, dict):
        items = [*value, *value.values()] if kind is dict else value
        small = depth < MAX_DEPTH and len(items) <= MAX_ATTRIBUTE_BYTES
        return small and all(_is_literal(item, depth + 1) for item in items)
    if kind is float:
        return math.isfinite(value)
    if kind is int:
        return bool(value.bit_length() <= MAX_ATTRIBUTE_BYTES)
    return len(value) <= MAX_ATTRIBUTE_BYTES if kind in (str, bytes) else kind in (bool, type(None))


def _survives_any_serializer(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_survives_any_serializer, value))
    if isinstance(value, dict):
        # kombu's JSON makes an object of a dict with "__type__".
        named = all(isinstance(key, str) and key != "__type__" for key in value)
        return named and _survives_any_serializer([*value, *value.values()])
    if isinstance(value, str):
        return not re.search("[\0\ud800-\udfff]", value)
    return (
        value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    )


def _size(value: object) -> int:
    return len((value if isinstance(value, str) else repr(value)).encode(errors="replace"))


def _keep_attributes(
    error: BaseException, redactor: Redactor, args: Sequence[object]
) -> dict[str, Any]:
    """Each is kept exactly or left out, since the caller's code will use it."""
    extra: dict[str, Any] = {"attributes": {}}
    left_out = {}
    for name, value in _attributes(error).items():
        fits = _is_literal(value) and _size(value) <= MAX_ATTRIBUTE_BYTES
        # Celery stores the arguments, whatever is in them.
        stored = any(value is arg for arg in error.args)
        if not fits or (not stored and redactor.finds_secret(name, value)):
            left_out[name] = value
        elif _survives_any_serializer(value):
            extra["attributes"][name] = value
        else:
            extra.setdefault("literals", {})[name] = ascii(value)
    if left_out and (wrong := _made_wrong(type(error), args, left_out)):
        extra["unknown"] = wrong
    return extra


def _made_wrong(
    kind: type[BaseException], args: Sequence[object], values: dict[str, object]
) -> list[str]:
    """The attributes to which ``__init__`` would give another value, from the stored arguments."""
    with suppress(Exception):
        args = json.loads(json.dumps(args))
    made = getattr(_instance(kind, tuple(args)), "__dict__", {})

    def is_right(name: str) -> bool:
        try:
            return type(made[name]) is type(values[name]) and bool(made[name] == values[name])
        except Exception:
            return False

    return [name for name in values if made.get(name) is not None and not is_right(name)]


def flatten(
    error: BaseException,
    redactor: Redactor,
    basics: Callable[[BaseException], dict[str, Any]],
    depth: int = 0,
) -> dict[str, Any]:
    """Celery's record of an exception, from ``basics``, with its attributes and cause added."""
    record = basics(error)
    extra = _keep_attributes(error, redactor, record.get("exc_message") or ())
    if not error.args and (text := message_of(error)):
        # Only ever printed, by a stand-in for a class that cannot be made again.
        extra["text"] = shorten(redactor.scrub(text), MAX_ATTRIBUTE_BYTES)
    if isinstance(error.__cause__, Exception) and depth < MAX_CAUSES:
        extra["cause"] = flatten(error.__cause__, redactor, basics, depth + 1)
    return {**record, EXTRA: extra}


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
    _restore(error, extra)
    if extra.get("cause"):
        error.__cause__ = rebuild(extra["cause"], fallback)
    return error


def _restore(error: BaseException, extra: Mapping[str, Any]) -> None:
    values = dict(extra.get("attributes", {}))
    for name, text in extra.get("literals", {}).items():
        with suppress(Exception):
            values[name] = ast.literal_eval(text[: 10 * MAX_ATTRIBUTE_BYTES])
    for name in extra.get("unknown", ()):
        vars(error).pop(name, None)
    for name, value in values.items():
        if not name.startswith("__"):
            with suppress(Exception):
                BaseException.__setattr__(error, name, value)  # A frozen dataclass's would refuse.
    try:
        str(error)
    except AttributeError:
        # It prints an attribute that was left out, and logging it must not raise.
        kind: type = type(error)
        with suppress(TypeError):
            error.__class__ = _printing_its_args(kind)


@cache
def _printing_its_args(kind: type) -> type:
    def reduce(error: BaseException) -> tuple[object, ...]:
        return kind, error.args, vars(error)

    members = {"__str__": BaseException.__str__, "__reduce__": reduce, "__slots__": ()}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), members | names)


def _instance(kind: type[BaseException], args: tuple[object, ...]) -> BaseException | None:
    with suppress(Exception):
        error = kind(*args)
        if type(error) is kind:
            error.args = args
            return error
    # Its __init__ takes other arguments than it passes on.
    with suppress(Exception):
        builtin: type[BaseException] = next(
            base for base in kind.__mro__ if base.__module__ == "builtins"
        )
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
