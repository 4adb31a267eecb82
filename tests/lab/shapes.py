"""Workflows as plain data, with what they must do worked out apart from failwell and Celery.

A shape is a step's name, or ``Chain``, ``Group``, ``Chord`` or ``Replace`` of shapes.
"""

import operator
from dataclasses import dataclass
from functools import reduce

from celery import chord, group

from lab.tasks import value_of


class Chain(tuple):
    def __new__(cls, *parts):
        return super().__new__(cls, parts)

    def __repr__(self):
        return f"{type(self).__name__}{super().__repr__()}"


class Group(Chain):
    pass


@dataclass(frozen=True)
class Chord:
    header: tuple
    body: object


@dataclass(frozen=True)
class Replace:
    """A step that replaces itself. The last step of ``by`` takes its id."""

    name: str
    by: object


def parts(shape):
    if isinstance(shape, Chord):
        return (*shape.header, shape.body)
    return (shape.by,) if isinstance(shape, Replace) else shape


def names(shape):
    """The steps in workflow order."""
    return [shape] if isinstance(shape, str) else [n for part in parts(shape) for n in names(part)]


def finals(shape):
    if isinstance(shape, str):
        return [shape]
    chosen = shape if isinstance(shape, Group) else parts(shape)[-1:]
    return [name for part in chosen for name in finals(part)]


def ids(shape):
    """The name that each step's id is made from."""
    if isinstance(shape, str):
        return {shape: shape}
    found = {name: id for part in parts(shape) for name, id in ids(part).items()}
    if isinstance(shape, Replace):
        found[finals(shape)[0]] = shape.name
    return found


def started(shape, bad):
    """The steps that are reached when those in ``bad`` go wrong, and whether all went well."""
    if isinstance(shape, str):
        return [shape], shape not in bad
    if isinstance(shape, Chord):
        shape = Chain(Group(*shape.header), shape.body)
    reached, well = [], True
    for part in parts(shape):
        if well or isinstance(shape, Group):
            more, went_well = started(part, bad)
            reached, well = reached + more, well and went_well
    return reached, well


def interpret(shape, given=()):
    """The inputs of each step in a healthy run, and the workflow's value."""
    if isinstance(shape, str):
        return {shape: list(given)}, value_of(shape, given)
    if isinstance(shape, Chord):
        shape = Chain(Group(*shape.header), shape.body)
    inputs, values = {}, []
    for part in parts(shape):
        more, value = interpret(part, given if isinstance(shape, Group) else values[-1:] or given)
        inputs, values = inputs | more, [*values, value]
    return inputs, values if isinstance(shape, Group) else values[-1]


def in_header(shape, step):
    """Whether a chord waits for the step."""
    if isinstance(shape, str):
        return False
    if isinstance(shape, Chord) and step in names(Group(*shape.header)):
        return True
    if type(shape) is Chain and any(
        isinstance(part, Group) and step in names(part) for part in shape[:-1]
    ):
        return True
    return any(in_header(part, step) for part in parts(shape))


def piped(*signatures):
    return reduce(operator.or_, signatures)


def build(case, shape, make, nameless=None, link=piped):
    """The canvas. ``make`` gives the signature for a step's name, and ``link`` makes a chain."""
    if isinstance(shape, str):
        signature = make(shape)
    elif isinstance(shape, Replace):
        by = build(case, shape.by, make, finals(shape)[0], link)
        signature = case.task("replace", name=shape.name, by=by).set(task_id=case.id(shape.name))
    else:
        built = [build(case, part, make, nameless, link) for part in parts(shape)]
        if isinstance(shape, Chord):
            return chord(built[:-1], built[-1], app=case.app)
        return group(built, app=case.app) if isinstance(shape, Group) else link(*built)
    if finals(shape)[0] == nameless:
        del signature.options["task_id"]
    return signature


SHAPES = {
    "alone": "X",
    "chain": Chain("a", "X", "b", "c"),
    "then_group": Chain("a", "X", Group("b", "c")),
    "then_group_then": Chain("a", "X", Group("b", "c"), "d"),
    "group_in_chain": Chain("a", Group("s", "X"), "b", "c"),
    "group": Group("s", "X", "t"),
    "header": Chord(("s", "X"), "b"),
    "body": Chord(("a", "b"), "X"),
    "chord_of_chains": Chord((Chain("a", "X", "b"), Chain("s", "t")), "c"),
    "then_chord": Chain("a", "X", Chord(("b", "c"), "d"), "e"),
    "nested_chords": Chord((Chord(("s", "X"), "b"), "t"), "c"),
    "replaced": Chain("p", Replace("r", Chain("a", "X", "b")), "q"),
    "inner_body": Chord((Chord(("s", "t"), "X"), "u"), "c"),
    "three_deep": Chord((Chain("a", Chord((Chord(("s", "X"), "b"), "t"), "c")), "u"), "d"),
}
