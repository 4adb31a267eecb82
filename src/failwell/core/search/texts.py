"""The searchable texts of a run: its key, and what its attempts hold redacted.

A search reads very many runs, so it parses none. A store gives a run's *cuttings*: the key, a line
break, and pieces of its attempts' JSON that have at least the members named in ``KINDS``.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from failwell.core import records

#: The prefixes of the fields that hold attempts.
FIELDS = (records.ATTEMPT, records.GUESSED)
#: What each text is, by its name in the JSON.
KINDS = {"args": "arguments", "markings": "stamps", "message": "error"}

_MEMBER = re.compile(rf'"({"|".join(KINDS)})":"([^"\\]*(?:\\.[^"\\]*)*)"')
_START = re.compile(r'"start":(\d{1,20})')


class Text(NamedTuple):
    #: ``key``, or one of the values of ``KINDS``.
    kind: str
    text: str


def texts_in(cuttings: str) -> list[Text]:
    key, _, pieces = cuttings.rpartition("\n")
    found = [Text("key", key)] if key else []
    for name, text in dict.fromkeys(_MEMBER.findall(pieces)):
        with suppress(ValueError):
            found.append(Text(KINDS[name], json.loads(f'"{text}"') if "\\" in text else text))
    return found


def cut(fields: Mapping[str, str]) -> str:
    """Cuttings with nothing to spare, the earliest step's first."""

    def order(value: str) -> tuple[bool, float]:
        start = _START.search(value)
        return '"sender":' in value, int(start[1]) if start else float("inf")

    values = sorted((one for name, one in fields.items() if name.startswith(FIELDS)), key=order)
    pieces = dict.fromkeys(found[0] for one in values for found in _MEMBER.finditer(one))
    return f"{fields.get(records.KEY, '')}\n{''.join(pieces)}"


def first(texts: Iterable[Text], kind: str) -> str:
    return next((one.text for one in texts if one.kind == kind and one.text), "")
