"""A call's arguments by the names of its task's parameters, however they were passed."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from types import NoneType, UnionType
from typing import Union, get_args, get_origin

from celery import Task

#: Stands for what the step before has yet to return.
RESULT = object()
#: The modules whose types an argument has as it is. A pydantic model, for one, travels as a dict.
_PLAIN = ("builtins", "datetime", "decimal", "uuid")


def _parameters(task: Task | None) -> Mapping[str, Parameter]:
    for evaluated in (True, False):
        with suppress(Exception):  # An annotation may name what only a type checker imports.
            if task is not None:
                return inspect.signature(task.run, eval_str=evaluated).parameters
    return {}


class Call:
    def __init__(
        self, task: Task | None, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        declared = _parameters(task).items()
        self._declared = {name: one for name, one in declared if one.kind is not one.VAR_KEYWORD}
        self._places = [name for name, one in declared if one.kind <= one.VAR_POSITIONAL]

    @property
    def names(self) -> list[str]:
        """Not any that ``**kwargs`` would take, or a misspelt one would change nothing unseen."""
        return [*{**self._declared, **self.kwargs}]

    def _place(self, name: str) -> int | slice | None:
        """Where it is among the positional arguments, or would have to go."""
        if name not in self._places:
            return None
        index, kind = self._places.index(name), self._declared[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            return slice(index, None)
        return index if index < len(self.args) or kind is Parameter.POSITIONAL_ONLY else None

    def by_position(self, name: str) -> bool:
        return self._place(name) is not None

    def get(self, name: str) -> object:
        """``Parameter.empty`` if the call leaves it out."""
        if (place := self._place(name)) is None:
            return self.kwargs.get(name, Parameter.empty)
        with suppress(IndexError):
            return self.args[place]
        return Parameter.empty

    def type_of(self, name: str) -> type | None:
        """That of its value, or else of its annotation or its default."""
        value, declared = self.get(name), self._declared.get(name)
        if all(value is not blank for blank in (None, RESULT, Parameter.empty)):
            return type(value)
        if declared is None:
            return None
        hint = declared.annotation
        hints = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        kinds = [get_origin(one) or one for one in hints if one is not NoneType]
        if len(kinds) == 1 and getattr(kinds[0], "__module__", "") in _PLAIN:
            return kinds[0] if isinstance(kinds[0], type) else None
        default = declared.default
        return None if default is None or default is Parameter.empty else type(default)

    def set(self, name: str, value: object) -> None:
        """Raises ``ValueError`` with what stands in the way."""
        if (place := self._place(name)) is None:
            self.kwargs[name] = value
            return
        if self._places.index(name) > len(self.args):
            raise ValueError(f"takes {name} only by position, and one before it was not passed")
        if isinstance(place, int):
            self.args[place : place + 1] = [value]
            if self._declared[name].kind is Parameter.POSITIONAL_OR_KEYWORD:
                self.kwargs.pop(name, None)  # It may have failed for having been passed twice.
        elif isinstance(value, list | tuple):
            self.args[place] = value
        else:
            raise ValueError(f"needs a list for *{name}")
