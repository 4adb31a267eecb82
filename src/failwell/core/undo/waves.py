"""The order of a run's undos. They go in waves, and a wave starts once the last has succeeded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from failwell.core import records
from failwell.core.canvas import Node
from failwell.core.records import Record, dump
from failwell.core.report.assemble import Assembly
from failwell.core.report.graph import UNDO_ROOT
from failwell.core.report.run import Branch, Step
from failwell.core.ticket import digest


class Undo(NamedTuple):
    id: str
    task: str
    #: The id of the step that it undoes.
    of: str


def arrange(tree: Branch, undos: Mapping[str, Sequence[Undo]]) -> list[list[Undo]]:
    """``undos`` has each step's, innermost first."""
    waves: dict[int, list[Undo]] = defaultdict(list)

    def place(branch: Branch, wave: int) -> int:
        for item in reversed(branch):
            if isinstance(item, Step):
                for undo in reversed(undos.get(item.id, ())):
                    waves[wave].append(undo)
                    wave += 1
            else:
                wave = max(place(inner, wave) for inner in item.branches)
        return wave

    return [waves[number] for number in range(place(tree, 0))]


def plan(waves: Sequence[Sequence[Undo]]) -> str:
    """A plan like any other, so that every report shows the undos as steps."""
    nodes, before = [], list[str]()
    for number, wave in enumerate(waves):
        join = f"{UNDO_ROOT} {number}" if number else UNDO_ROOT
        nodes += [Node(join, None, before), *(Node(one.id, one.task, [join]) for one in wave)]
        before = [one.id for one in wave]
    return dump({"nodes": nodes, "waves": [{one.id: one.of for one in wave} for wave in waves]})


def step_key(undo_id: str) -> str:
    return digest("undo", undo_id)


def due(record: Record, assembly: Assembly) -> list[Step]:
    """The undos that may start, and that the journal has no word of."""
    steps = {step.id: step for step in assembly.current}
    if not any(step.holds_up for step in steps.values()):
        for wave in record.get(records.UNDO_PLAN).get("waves", ()):
            if left := [steps[one] for one in wave if steps[one].state in ("pending", "running")]:
                unseen = (step for step in left if step.id not in assembly.step_keys)
                return [step for step in unseen if step_key(step.id) not in record.step_states]
    return []
