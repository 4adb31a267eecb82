"""The workflows of a run, made from its seed, and the value that each must reach."""

import json
import random
import zlib
from dataclasses import dataclass, field, replace

#: How a step behaves, and how often. The failing ones succeed once the causes are mended, but
#: for "allowed", which always fails inside ``allow_failure``.
TRAITS = {"plain": 87, "fails": 4, "exits": 1, "stops": 2, "retries": 4, "allowed": 2}
DEFAULT = "default"
#: The share of steps that sleep.
SLOW = 0.08


@dataclass(frozen=True)
class Step:
    name: str
    trait: str = "plain"
    acks_late: bool = False
    #: In seconds. Slow steps give the faults something to hit.
    nap: float = 0
    #: The steps that must have succeeded before it starts.
    after: tuple[str, ...] = ()
    #: The step whose task id it takes over, as the last step of a replacement does.
    heir_of: str = ""


def compute(name, value):
    """A step's result depends on its input, so a final value vouches for every step before it."""
    return zlib.crc32(json.dumps([name, value]).encode())


@dataclass
class Flow:
    """``tree`` is a ``Step``, or a list of a kind and parts.

    The kinds are chain, group, chord (its last part is the body) and replace (its first part
    replaces itself with a chain of the others).
    """

    number: int
    tree: Step | list
    steps: dict[str, Step] = field(init=False, default_factory=dict)
    #: What each step must be given.
    inputs: dict[str, object] = field(init=False, default_factory=dict)
    finals: tuple[str, ...] = field(init=False)
    value: object = field(init=False)

    def __post_init__(self):
        self.finals, self.value = self._walk(self.tree, (), None)

    @property
    def is_group(self):
        return isinstance(self.tree, list) and self.tree[0] == "group"

    @property
    def firsts(self):
        return [name for name, step in self.steps.items() if not step.after]

    def successors(self, name):
        return [step.name for step in self.steps.values() if name in step.after]

    def branch(self, *names):
        """These steps and all that wait for them."""
        found = set(names)
        for step in self.steps.values():
            if not found.isdisjoint(step.after):
                found.add(step.name)
        return found

    def task_id(self, name, edition=0):
        return task_id(self.number, self.steps[name].heir_of or name, edition)

    def _walk(self, node, after, value):
        if isinstance(node, Step):
            self.steps[node.name], self.inputs[node.name] = replace(node, after=after), value
            special = {"allowed": DEFAULT, "replaces": value}
            return (node.name,), special.get(node.trait, compute(node.name, value))
        kind, *parts = node
        if kind in ("group", "chord"):
            members, parts = (parts, []) if kind == "group" else (parts[:-1], parts[-1:])
            ends = [self._walk(member, after, value) for member in members]
            after, value = sum((names for names, _ in ends), ()), [one for _, one in ends]
        for part in parts:
            after, value = self._walk(part, after, value)
        return after, value


def task_id(number, name, edition=0):
    return f"w{number}-{name}" + ("-again" if edition else "")


def generate(seed, count):
    return [Flow(number, _Maker(f"{seed}/{number}").tree()) for number in range(count)]


class _Maker:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), iter("abcdefghijklmnop")

    def step(self):
        dice = self.random
        [trait] = dice.choices(list(TRAITS), list(TRAITS.values()))
        nap = round(dice.uniform(0.1, 0.6), 2) if dice.random() < SLOW else 0
        return Step(next(self.names), trait, dice.random() < 0.2, nap)

    def steps(self, least, most):
        return [self.step() for _ in range(self.random.randint(least, most))]

    def chord(self, *first):
        return ["chord", *first, *self.steps(2 - len(first), 3 - len(first)), self.step()]

    def fan(self):
        """A chord whose body is a group."""
        return ["chord", *self.steps(2, 2), ["group", *self.steps(2, 3)]]

    def replacing(self):
        first = replace(self.step(), trait="replaces")
        middle = self.step()
        # An allowed step cannot be told from the step whose id it takes.
        last = replace(self.step(), heir_of=first.name, trait="plain")
        return ["replace", first, middle, last]

    def tree(self):
        shapes = [
            (25, self.step),
            (35, lambda: ["chain", *self.steps(2, 4)]),
            (10, lambda: ["group", *self.steps(2, 4)]),
            (12, self.chord),
            (6, lambda: ["chain", self.step(), self.chord(), self.step()]),
            (4, lambda: self.chord(["chain", *self.steps(2, 2)])),
            (3, lambda: self.chord(self.chord())),
            (5, lambda: ["chain", self.replacing(), self.step()]),
            (2, lambda: ["chain", self.fan(), *self.steps(1, 2)]),
            (2, lambda: ["chain", self.fan(), self.chord()]),
            (1, lambda: ["chain", self.fan(), self.fan(), self.step()]),
        ]
        weights, makers = zip(*shapes, strict=True)
        return self.random.choices(makers, weights)[0]()
