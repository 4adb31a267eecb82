"""Reads a value that somebody typed, as the type that its parameter has."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from uuid import UUID

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)
_READERS: dict[type, Callable[[str], object]] = {
    bool: lambda text: _TRUTH[text.lower()],
    int: int,
    float: float,
    Decimal: Decimal,
    UUID: UUID,
    datetime: lambda text: datetime.fromisoformat(text.replace("Z", "+00:00")),
    date: date.fromisoformat,
    time: time.fromisoformat,
    bytes: str.encode,
}


@dataclass(frozen=True)
class Typed:
    """``137`` may be a number or a postcode, and only its parameter can say which."""

    text: str
    #: The text as JSON, or else itself.
    guess: object

    def as_a(self, kind: type | None) -> object:
        """``None`` if nothing says what type it should have. A ``ValueError`` names the type."""
        kind = kind or {"{": dict, "[": list}.get(self.text.lstrip()[:1])
        if kind is None:
            return self.guess
        if kind is str:
            return self.text
        if kind not in _READERS:
            if isinstance(self.guess, list if kind in (tuple, set) else kind):
                return self.guess
            raise ValueError(kind.__name__)
        try:
            value = _READERS[kind](self.text.strip())
        except (ArithmeticError, KeyError, ValueError):
            raise ValueError(kind.__name__) from None
        if isinstance(value, float | Decimal) and not math.isfinite(value):
            raise ValueError(kind.__name__)
        return value
