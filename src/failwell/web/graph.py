"""Lays a workflow out for the SVG: chains from left to right, and groups from top to bottom."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from failwell.core.redaction.redact import one_line
from failwell.core.report import phrases
from failwell.core.report.run import Branch, Fork, Step, fold, steps_in

WIDTH, HEIGHT = 184, 52
_ACROSS, _DOWN, _MARGIN = 44, 12, 6
_LETTERS = 20
#: A group shows this many rows, and a group inside it half as many.
_ROWS = 6
#: A chain longer than this folds its stretches of like steps.
_LONG = 8

Point = tuple[int, int]


class Box(NamedTuple):
    x: int
    y: int
    label: str
    detail: str
    #: A step state, ``partial`` or ``folded``.
    look: str
    title: str
    #: The step's place in the page's list, if it is there.
    number: int | None = None


class _Folded(NamedTuple):
    states: Mapping[str, int]


@dataclass
class Drawing:
    boxes: list[Box]
    #: SVG path data.
    edges: list[str]
    width: int
    height: int
    #: The size of each box.
    box: tuple[int, int] = (WIDTH, HEIGHT)


@dataclass
class _Block:
    """A part of the drawing, with its own origin."""

    width: int = 0
    height: int = 0
    boxes: list[Box] = field(default_factory=list)
    edges: list[tuple[Point, Point]] = field(default_factory=list)
    entries: list[Point] = field(default_factory=list)
    exits: list[Point] = field(default_factory=list)

    def put(self, part: "_Block", x: int, y: int) -> tuple[list[Point], list[Point]]:
        """Returns the part's entries and exits, where they now are."""

        def moved(point: Point) -> Point:
            return point[0] + x, point[1] + y

        self.boxes += [box._replace(x=box.x + x, y=box.y + y) for box in part.boxes]
        self.edges += [(moved(start), moved(end)) for start, end in part.edges]
        self.width = max(self.width, x + part.width)
        self.height = max(self.height, y + part.height)
        return list(map(moved, part.entries)), list(map(moved, part.exits))


def draw(tree: Branch, numbers: Mapping[str, int]) -> Drawing:
    whole = _Block()
    whole.put(_chain(tree, numbers, _ROWS), _MARGIN, _MARGIN)
    edges = [_curve(*edge) for edge in whole.edges]
    return Drawing(whole.boxes, edges, whole.width + _MARGIN, whole.height + _MARGIN)


def _curve(start: Point, end: Point) -> str:
    """Straight until the last gap, so that it never crosses a longer branch beside it."""
    (x1, y1), (x2, y2) = start, end
    bend = max(x1, x2 - _ACROSS)
    middle = (bend + x2) // 2
    return f"M{x1} {y1}H{bend}C{middle} {y1} {middle} {y2} {x2} {y2}"


def _chain(branch: Branch, numbers: Mapping[str, int], rows: int) -> _Block:
    parts = [
        _group(item, numbers, rows) if isinstance(item, Fork) else _box(item, numbers)
        for item in _shortened(branch)
    ]
    block, height = _Block(), max((part.height for part in parts), default=0)
    for position, part in enumerate(parts):
        x = block.width + _ACROSS * bool(position)
        meet = len(block.exits) > 1 and len(part.entries) > 1
        entries, exits = block.put(part, x + _ACROSS * meet, (height - part.height) // 2)
        if meet:
            # Two groups join at one point, and not each member with each.
            joint = (x, height // 2)
            block.edges += [(end, joint) for end in block.exits]
            block.exits = [joint]
        block.edges += [(start, end) for start in block.exits for end in entries]
        block.entries, block.exits = block.entries or entries, exits
    return block


def _shortened(branch: Branch) -> list[Step | Fork | _Folded]:
    if len(branch) <= _LONG:
        return list(branch)

    def likeness(item: Step | Fork) -> object:
        steps = list(steps_in([item]))
        if any(step.outcome != "succeeded" or step.state == "running" for step in steps):
            return id(item)
        return {step.state for step in steps}

    shown: list[Step | Fork | _Folded] = []
    for _, like in groupby(branch, likeness):
        items = list(like)
        if len(items) > 3:
            between = Counter(str(step.state) for step in steps_in(items[1:-1]))
            shown += [items[0], _Folded(between), items[-1]]
        else:
            shown += items
    return shown


def _group(fork: Fork, numbers: Mapping[str, int], rows: int) -> _Block:
    shown, hidden = fold(fork, rows)
    parts = [_chain(branch, numbers, _ROWS // 2) for branch in shown]
    parts += [_box(_Folded(hidden), numbers)] if hidden else []
    block = _Block()
    for position, part in enumerate(parts):
        entries, exits = block.put(part, 0, block.height + _DOWN * bool(position))
        block.entries += entries
        block.exits += exits
    return block


def _box(item: Step | _Folded, numbers: Mapping[str, int]) -> _Block:
    if isinstance(item, _Folded):
        states = sorted(item.states.items(), key=lambda pair: pair[0] == "succeeded")
        detail = ", ".join(f"{number:,} {state}" for state, number in states)
        label = phrases.count(sum(item.states.values()), "more step")
        short = detail if len(detail) <= 26 else detail[:25] + "…"
        box = Box(0, 0, label, short, "folded", detail)
    else:
        name = one_line(item.task)
        # The end of a dotted name is the part that tells tasks apart.
        label = name if len(name) <= _LETTERS else "…" + name[1 - _LETTERS :]
        look = "partial" if item.outcome == "partial" else item.state
        title = f"{item.task}({item.arguments}) {item.state}"
        box = Box(0, 0, label, _detail(item), look, title, numbers.get(item.id))
    return _Block(WIDTH, HEIGHT, [box], [], [(0, HEIGHT // 2)], [(WIDTH, HEIGHT // 2)])


def _detail(step: Step) -> str:
    extra = phrases.took(step.started, step.ended)
    if step.allowed:
        extra = "allowed"
    elif step.failed_items and not step.halts:
        return f"{phrases.count(len(step.failed_items), 'item')} failed"
    elif len(step.attempts) > 1:
        extra = f"{len(step.attempts)} attempts"
    return " · ".join(filter(None, (step.state, extra)))
