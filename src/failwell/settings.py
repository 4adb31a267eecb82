"""The ``failwell_*`` settings, read from Celery's configuration as people type them."""

import base64
import difflib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from celery.app.utils import Settings as CelerySettings
from celery.exceptions import ImproperlyConfigured
from kombu.utils.imports import symbol_by_name

PREFIX = "failwell_"
DAY = 86400.0
#: A worker beats this many times in each lease.
BEATS_PER_LEASE = 6
#: How many leases a silent worker gets while nothing shows that it has died.
LEASES_OF_DOUBT = 8

_SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY),
}
_BYTES = {"": 1.0, "b": 1.0} | {
    letter + suffix: 1024.0**power
    for power, letter in enumerate("kmg", 1)
    for suffix in ("", "b", "i", "ib")
}
#: People write "no limit" as a huge number, which a store may not take.
_PLENTY = 1e12
_AMOUNT = r"(\d*\.?\d+)\s*([a-z]*)\s*"


def _amount(value: object, units: dict[str, float], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 <= value < math.inf:
            return float(min(value, _PLENTY))
        raise ValueError(expected)
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(value).strip().lower())
    text = re.sub(r"(?<=[a-z]),(?=\s*\d)", " ", text)
    parts = re.findall(_AMOUNT, text)
    whole = re.fullmatch(r"[\d.a-z\s]+", text) and not re.sub(_AMOUNT, "", text)
    if not whole or any(unit not in units or (len(parts) > 1 and not unit) for _, unit in parts):
        raise ValueError(expected)
    return min(round(sum(float(number) * units[unit] for number, unit in parts), 6), _PLENTY)


def duration(value: object) -> float:
    """Seconds, from a number, a ``timedelta`` or text such as ``7d`` or ``1h 30m``."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return _amount(value, _SECONDS, "a number of seconds, or a duration such as '12h' or '7d'")


def _size(value: object) -> int:
    return int(_amount(value, _BYTES, "a number of bytes, or a size such as '256MB'"))


def _count(value: object) -> int:
    expected = "a whole number such as 10000"
    number = _amount(value, {"": 1, "k": 1000}, expected)
    if number != int(number):
        raise ValueError(expected)
    return int(number)


def _at_least_one(parse: Callable[[object], float], unit: str) -> Callable[[object], float]:
    def checked(value: object) -> float:
        if (number := parse(value)) < 1:
            raise ValueError(f"at least 1{unit}")
        return number

    return checked


def _text(value: object) -> str:
    return str(value).strip()


def _listed(value: object) -> list[object]:
    if isinstance(value, str):
        return [name for name in re.split(r"[\s,]+", value) if name]
    return list(value) if isinstance(value, Iterable) else [value]


def _names(value: object) -> tuple[str, ...]:
    return tuple(str(name).strip().lower() for name in _listed(value))


def _keys(value: object) -> tuple[str, ...]:
    """Fernet keys, each in its one usual spelling."""
    keys = []
    for place, one in enumerate(_listed(_decoded(value)), 1):
        text = str(_decoded(one)).strip().strip("\"'")
        if not re.fullmatch("[A-Za-z0-9_+/-]{43}=?", text):
            raise ValueError(
                f"Fernet keys, newest first, which entry {place} is not. "
                "cryptography.fernet.Fernet.generate_key() makes one"
            )
        keys.append(base64.urlsafe_b64encode(base64.urlsafe_b64decode(text[:43] + "=")).decode())
    if keys and not find_spec("cryptography"):
        raise ImproperlyConfigured(
            f"{PREFIX}encryption_keys needs cryptography: pip install 'failwell[encryption]'"
        )
    return tuple(keys)


def _decoded(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def exception_classes(value: object) -> tuple[type[BaseException], ...]:
    """Exception classes, from one or several classes or dotted names."""
    classes = []
    for item in _listed(value or ()):
        found = item
        if isinstance(item, str):
            name = item.strip()
            try:
                found = symbol_by_name(name if re.search("[.:]", name) else f"builtins.{name}")
            except (ImportError, AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"importable dotted names ({error})") from None
        if not (isinstance(found, type) and issubclass(found, BaseException)):
            raise ValueError(f"exception classes or their dotted names, which {item!r} is not")
        classes.append(found)
    return tuple(classes)


PARSERS: dict[str, Callable[[object], object]] = {
    "backend": _text,
    "namespace": _text,
    "stop_on": exception_classes,
    "redact": _names,
    "encryption_keys": _keys,
    "lease": _at_least_one(duration, " second"),
    "stalled_after": _at_least_one(duration, " second"),
    "max_crashes": _at_least_one(_count, ""),
    "alert_again_after": duration,
    "keep_succeeded": _count,
    "keep_succeeded_for": duration,
    "keep_unsuccessful": _count,
    "keep_unsuccessful_for": duration,
    "keep_silent_for": duration,
    "max_bytes": _size,
    "max_message_bytes": _size,
}


def read(conf: CelerySettings, name: str) -> Any:
    """One setting, parsed; ``None`` if it is unset or blank."""
    key = PREFIX + name
    value = conf.get(key)
    if value is None:
        value = conf.get(key.upper())
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        return PARSERS[name](value)
    except ValueError as expected:
        shown = "not usable" if name == "encryption_keys" else repr(value)
        raise ImproperlyConfigured(f"{key} is {shown}. Set it to {expected}.") from None


def unknown(conf: CelerySettings) -> Iterator[tuple[str, str | None]]:
    """Each key that looks like one of ours but is no setting, and the setting nearest to it."""
    for key in sorted(map(str, list(conf.keys()))):
        before, found, name = key.lower().partition(PREFIX)
        if found and before == (conf.prefix or "").lower() and name not in PARSERS:
            close = difflib.get_close_matches(name, PARSERS, 1)
            yield key, PREFIX + close[0] if close else None


@dataclass(frozen=True)
class Settings:
    """Every setting but ``stop_on``, whose modules may be importable only once tasks run."""

    backend: str | None = field(default=None, repr=False)
    namespace: str | None = None
    redact: tuple[str, ...] = ()
    encryption_keys: tuple[str, ...] = field(default=(), repr=False)
    lease: float = 15.0
    stalled_after: float = 120.0
    max_crashes: int = 3
    alert_again_after: float = 900.0
    keep_succeeded: int = 10_000
    keep_succeeded_for: float = DAY
    keep_unsuccessful: int = 100_000
    keep_unsuccessful_for: float = 14 * DAY
    keep_silent_for: float = 14 * DAY
    max_bytes: int | None = None
    max_message_bytes: int = 8 * 1024**2

    @classmethod
    def of(cls, conf: CelerySettings) -> "Settings":
        values = {name: read(conf, name) for name in cls.__dataclass_fields__}
        return cls(**{name: value for name, value in values.items() if value is not None})

    def byte_budget(self, maxmemory: int) -> int:
        """What the journal may take of a Redis with this ``maxmemory`` (0 for none)."""
        if self.max_bytes is not None:
            return self.max_bytes
        default = 512 * 1024**2
        return min(default, maxmemory // 10) if maxmemory else default
