"""Names a loop and its items in a way that a later attempt will find again."""

import ast
import linecache
from functools import lru_cache
from types import FrameType
from uuid import UUID

from failwell.core.payloads import ItemKey
from failwell.core.ticket import digest


def plain_key(key: object, chosen: bool) -> ItemKey | None:
    """``chosen`` says that it came from a ``key=`` function, which may give more kinds."""
    if isinstance(key, str | int) and not isinstance(key, bool):
        return int(key) if isinstance(key, int) else str.__str__(key)
    if isinstance(key, UUID):
        return str(key)
    if chosen and isinstance(key, tuple):
        parts = [plain_key(part, chosen) for part in key]
        return None if None in parts else repr(tuple(parts))
    if chosen and type(key).__module__ in ("datetime", "decimal", "pathlib"):
        return str(key)
    pk = getattr(key, "pk", None)
    return None if pk is None else plain_key(pk, True)


def place_of(frame: FrameType | None) -> str:
    """The text of the lines that led to a loop, and the values of the ``for`` loops around them.

    Line numbers would not survive the deploy that fixes the failure, and a count of the times
    that the loop has started would not survive a change in the list around it.
    """
    names: list[object] = []
    while frame and not str(frame.f_globals.get("__name__")).startswith(("failwell.", "celery.")):
        code, number = frame.f_code, frame.f_lineno
        text, variables = _surroundings(code.co_filename, code.co_firstlineno, number)
        names += [code.co_name, text, *(_value(frame.f_locals.get(name)) for name in variables)]
        frame = frame.f_back
    return digest(*names)


def _value(value: object) -> object:
    if type(value).__module__.startswith("failwell."):
        return None  # An item of an outer each, which its key names.
    return repr(value) if isinstance(value, dict | list) else plain_key(value, chosen=True)


@lru_cache(maxsize=1024)
def _surroundings(path: str, first: int, number: int) -> tuple[str, list[str]]:
    source = linecache.getlines(path)
    lines = ["".join(line.split()) for line in source[first - 1 : number]]
    try:
        nodes = list(ast.walk(ast.parse("".join(source))))
    except SyntaxError:
        nodes = []  # The file has been edited under the running worker.
    around = [
        node.target
        for node in nodes
        if isinstance(node, ast.For | ast.AsyncFor)
        and first <= node.lineno
        and node.body[0].lineno <= number <= (node.end_lineno or 0)
    ]
    variables = [
        one.id for target in around for one in ast.walk(target) if isinstance(one, ast.Name)
    ]
    text = f"{lines[-1]} {lines.count(lines[-1])}" if lines else str(number - first)
    return text, variables
