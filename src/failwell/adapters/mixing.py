"""Puts a mixin in front of an object's own class, whatever that class is."""

from functools import cache


@cache
def mixed(base: type, *mixins: type, below: tuple[type, ...] = ()) -> type:
    """``failwell_base`` on the new class is the class as it was."""
    if issubclass(base, mixins[0]):
        return base
    names = {"__module__": base.__module__, "__doc__": base.__doc__, "failwell_base": base}
    return type(base.__name__, (*mixins, base, *below), names | {"__qualname__": base.__qualname__})


def mix_into(instance: object, *mixins: type, below: tuple[type, ...] = ()) -> None:
    kind: type = type(instance)
    instance.__class__ = mixed(kind, *mixins, below=below)
