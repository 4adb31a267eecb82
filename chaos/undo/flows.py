"""Random workflows. A shape is a step, or a chain, chord or replacement made of ``parts``."""

import itertools
import random
from dataclasses import dataclass, field

#: What is done about a flow: by ``start``, or by an operator once it has gone wrong.
POLICIES = ("automatic", "roll back", "resume", "both at once", "cancel", "kill", "deadline")
_FATES = {None: 40, "retry": 2, "die before": 1, "die after": 1}


@dataclass
class Flow:
    number: int
    policy: str
    shape: dict = field(default_factory=dict)
    #: For each step, those that can only run after it.
    later: dict = field(default_factory=dict)
    #: The steps whose receipts an undo takes.
    undoable: set = field(default_factory=set)
    run: str = ""


def draw(seed, number):
    dice, names = random.Random(f"{seed} {number}"), itertools.count()
    flow, calls = Flow(number, POLICIES[number % len(POLICIES)]), []

    def call(name, fates):
        [fate] = dice.choices(list(fates), list(fates.values()))
        return {"name": name, "fate": fate, "seconds": dice.choice((0, 0, 0.01, 0.06))}

    def grow(depth, kind=None):
        """The shape, and its steps, of which the last gives its result."""
        kinds = ("step", "step", "step", "chain", "chord", "replace")
        kind = kind or (dice.choice(kinds) if depth else "step")
        if kind == "step":
            calls.append(call(name := f"s{next(names)}", _FATES))
            shape, steps, flow.later[name] = {"kind": kind, "call": calls[-1]}, [name], set()
        else:
            count = 1 if kind == "replace" else dice.randint(2, 3) + (kind == "chord")
            parts = [grow(depth - 1) for _ in range(count - (kind == "chord"))]
            parts += [grow(0)] if kind == "chord" else []
            for (_, before), (index, (_, after)) in itertools.product(parts, enumerate(parts)):
                follows = kind == "chain" or index == len(parts) - 1
                if follows and int(before[-1][1:]) < int(after[0][1:]):
                    for name in before:
                        flow.later[name].update(after)
            shape = {"kind": kind, "parts": [part for part, _ in parts]}
            steps = [name for _, own in parts for name in own]
        if steps[-1] == "s0" == steps[0] or dice.random() < 0.5:
            if steps[-1] not in flow.undoable:
                flow.undoable.add(steps[-1])
                shape["undo"] = call(steps[-1], _FATES | {"fail": 2})
        return shape, steps

    first, _ = grow(0)
    rest, steps = grow(3, "chain")
    flow.later["s0"].update(steps)
    flow.shape = {"kind": "chain", "parts": [first, rest]}
    if dice.random() < 0.8:
        dice.choice(calls[len(calls) // 2 :])["fate"] = "fail"
    return flow
