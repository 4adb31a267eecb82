"""Puts a mixin in front of an object's own class, whatever that class is."""

from functools import cache
from typing import Any


@cache
def mixed(mixin: type, base: type, *below: type) -> type:
    """``failwell_base`` on the new class is the class as it was."""
    if issubclass(base, mixin):
        return base
    names = {"__module__": base.__module__, "__doc__": base.__doc__, "failwell_base": base}
    return type(base.__name__, (mixin, base, *below), names | {"__qualname__": base.__qualname__})


def mix_into(instance: Any, mixin: type, *below: type) -> None:
    kind: type = type(instance)
    instance.__class__ = mixed(mixin, kind, *below)
