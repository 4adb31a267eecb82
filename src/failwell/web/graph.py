"""Lays a workflow out for the SVG: chains from left to right, and groups from top to bottom."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import NamedTuple

from failwell.core.redaction.redact import one_line
from failwell.core.report import phrases
from failwell.core.report.run import Branch, Fork, Step, fold, steps_in

WIDTH, HEIGHT = 184, 68
_ACROSS, _DOWN, _MARGIN = 44, 12, 6
_LETTERS, _SMALL_LETTERS = 20, 24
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
    #: The step's id.
    step: str = ""
    arguments: str = ""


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


def draw(tree: Branch, sought: str) -> Drawing:
    """The step with the id ``sought`` is never folded away."""
    whole = _Block()
    whole.put(_chain(tree, sought, _ROWS), _MARGIN, _MARGIN)
    edges = [_curve(*edge) for edge in whole.edges]
    return Drawing(whole.boxes, edges, whole.width + _MARGIN, whole.height + _MARGIN)


def _curve(start: Point, end: Point) -> str:
    """Straight until the last gap, so that it never crosses a longer branch beside it."""
    (x1, y1), (x2, y2) = start, end
    bend = max(x1, x2 - _ACROSS)
    middle = (bend + x2) // 2
    return f"M{x1} {y1}H{bend}C{middle} {y1} {middle} {y2} {x2} {y2}"


def _chain(branch: Branch, sought: str, rows: int, alike: str = "") -> _Block:
    parts = [
        _group(item, sought, rows) if isinstance(item, Fork) else _box(item, alike)
        for item in _shortened(branch, sought)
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


def _shortened(branch: Branch, sought: str) -> list[Step | Fork | _Folded]:
    if len(branch) <= _LONG:
        return list(branch)

    def likeness(item: Step | Fork) -> object:
        steps = list(steps_in([item]))
        if any(s.outcome != "succeeded" or s.state == "running" or s.id == sought for s in steps):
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


def _group(fork: Fork, sought: str, rows: int) -> _Block:
    shown, hidden = fold(fork, rows, sought)
    # A box has room for little, so it starts where the members' arguments differ.
    firsts = {step.arguments for one in shown for step in steps_in(one[:1]) if step.arguments}
    columns = zip(*(one.split(", ") for one in firsts if len(firsts) > 1), strict=False)
    alike = "".join(f"{one[0]}, " for one in takewhile(lambda one: len({*one}) == 1, columns))
    parts = [_chain(branch, sought, _ROWS // 2, alike) for branch in shown]
    parts += [_box(_Folded(hidden))] if hidden else []
    block = _Block()
    for position, part in enumerate(parts):
        entries, exits = block.put(part, 0, block.height + _DOWN * bool(position))
        block.entries += entries
        block.exits += exits
    return block


def _cut(text: str) -> str:
    return text if len(text) <= _SMALL_LETTERS else text[: _SMALL_LETTERS - 1] + "…"


def _box(item: Step | _Folded, alike: str = "") -> _Block:
    if isinstance(item, _Folded):
        states = sorted(item.states.items(), key=lambda pair: pair[0] == "succeeded")
        detail = ", ".join(f"{number:,} {state}" for state, number in states)
        label = phrases.count(sum(item.states.values()), "more step")
        box = Box(0, 0, label, _cut(detail), "folded", detail)
    else:
        name = one_line(item.task)
        # The end of a dotted name is the part that tells tasks apart.
        label = name if len(name) <= _LETTERS else "…" + name[1 - _LETTERS :]
        look = "partial" if item.outcome == "partial" else item.state
        title = f"{item.task}({item.arguments}) {item.state}"
        own = item.arguments.removeprefix(alike)
        arguments = _cut(one_line(own if own == item.arguments else f"…{own}"))
        box = Box(0, 0, label, _detail(item), look, title, item.id, arguments)
    return _Block(WIDTH, HEIGHT, [box], [], [(0, HEIGHT // 2)], [(WIDTH, HEIGHT // 2)])


def _detail(step: Step) -> str:
    extra = phrases.took(step.started, step.ended)
    if step.allowed:
        extra = "allowed"
    elif step.failed_items and not step.halts:
        return f"{phrases.count(len(step.failed_items), 'item')} failed"
    elif step.items and step.state == "running":
        done = sum(number for name, number in step.items.items() if name != "total")
        extra = f"{done:,}/{step.items['total']:,}" if "total" in step.items else f"{done:,} items"
    elif len(step.attempts) > 1:
        extra = f"{len(step.attempts)} attempts"
    return " · ".join(filter(None, (step.state, extra)))
