"""Whether ``argsrepr`` or ``kwargsrepr`` is Celery's own text, or hides something.

Nothing in a message says who wrote them. Making Celery's text again would be slow, and would
differ anyway after a trip through JSON. So this looks in the text for each of the values.
"""

from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from uuid import UUID

from failwell.core.redaction import objects

#: How far before its limit Celery may have cut a text.
_SLACK = 100
_SEQUENCES = (list, tuple, set, frozenset)
_PLAIN = (int, float, type(None), UUID, Decimal)


def is_masked(text: str, value: object, limit: int, levels: int) -> bool:
    """``limit`` and ``levels`` are the length and the depth at which Celery leaves off."""
    if not text.startswith(("(", "[", "{")):
        return bool(text or value)
    end, cut = 0, limit - _SLACK
    for piece in _pieces(value, levels):
        at = _find(text, piece, end)
        if at >= 0:
            end = at + len(piece)
        elif len(text) > cut and end + len(piece) > cut and "..." in text[-_SLACK:]:
            return end < cut - _SLACK and piece[:32].partition(" ")[0] not in text
        elif _find(text, piece, 0) < 0:  # Some serializers sort keys.
            return True
    return False


def _find(text: str, piece: str, start: int) -> int:
    at = text.find(piece, start)
    while at > 0 and piece[-1:].isdigit():
        after = at + len(piece)
        if not (text[at - 1].isdigit() or text[after : after + 1].isdigit()):
            break
        at = text.find(piece, at + 1)  # That was part of another number.
    return at


def _pieces(value: object, levels: int, in_object: bool = False) -> Iterator[str]:
    """Inside an object the text is Python's, which quotes in its own way."""
    if in_object and isinstance(value, str | bytes):
        yield repr(value[:4096])
    elif isinstance(value, str):
        yield "'" + value[:4096].replace("'", "\\'") + "'"
    elif isinstance(value, _PLAIN):
        yield str(value)
    elif isinstance(value, dict):
        for key, item in value.items() if levels else ():
            # JSON puts quotes around a key that was a number.
            yield key.replace("'", "\\'") if isinstance(key, str) else ""
            yield from _pieces(item, levels - 1, in_object)
    elif isinstance(value, list) and levels and set(map(type, value[:400])) == {int}:
        yield repr(value[:400])[1:-1]  # Long lists of ids are common, and this is much quicker.
    elif isinstance(value, _SEQUENCES):
        for item in value if levels else ():
            yield from _pieces(item, levels - 1, in_object)
    elif isinstance(value, bytes):
        yield _of_bytes(value[:4096])
    elif isinstance(value, date):
        yield f"({value.year}, {value.month}, {value.day}"
    else:
        yield type(value).__name__  # Its repr is the user's code, which may query a database.
        fields = objects.shown_fields(value) if levels or not in_object else None
        for item in (fields or {}).values():
            yield from _pieces(item, levels - 1 if in_object else 2, True)


def _of_bytes(value: bytes) -> str:
    try:
        return f"b'{value.decode()}'"
    except UnicodeDecodeError:
        return f"b'{value.hex()}'"
