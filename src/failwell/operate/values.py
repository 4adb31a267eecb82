"""Reads the values that somebody typed for a step. Each raises ``ValueError`` for a mistake."""

import json

from failwell.engine.resume.typed import Typed


def result(text: str) -> object:
    """JSON, or else text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise ValueError(f"The result is not valid JSON ({error}).") from None
        return text


def argument(name: str, text: str, exact: bool) -> object:
    """An ``exact`` one is JSON, whatever its parameter's type."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError) as error:
        if exact:
            raise ValueError(f"The value of {name} is not valid JSON ({error}).") from None
        value = text
    return value if exact else Typed(text, value)
