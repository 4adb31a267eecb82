"""The workflows of a run, made from its seed, and the value that each must reach."""

import json
import random
import zlib
from dataclasses import dataclass, field, replace

#: How a step behaves, and how often. The ones that go wrong succeed once they are mended, but for
#: "allowed", which always fails inside ``allow_failure``, and "retries", which needs no mending.
TRAITS = {"plain": 88, "fails": 3.5, "exits": 0.5, "stops": 1.5, "retries": 3.5, "allowed": 2}
TRAITS |= {"dies": 0.25, "soft-limit": 0.25, "hard-limit": 0.25}
#: For each kind of workflow: its share, and the traits of its steps. In a loop, one item fails,
#: kills its process or retries the task.
KINDS = {
    "resume": (78, TRAITS),
    "loop": (4, {"plain": 55, "fails": 5, "loop-fails": 20, "loop-dies": 6, "loop-retries": 12}),
    "cancel": (6, {"plain": 95, "retries": 5}),
    "roll-back": (6, {"plain": 72, "fails": 22, "stops": 3, "retries": 2, "dies": 1}),
    "roll-back-by-itself": (6, {"plain": 72, "fails": 22, "stops": 3, "retries": 2, "dies": 1}),
}
UNDO_TRAITS = {"plain": 92, "fails": 4, "retries": 3, "dies": 1}
DEFAULT = "default"
#: The shares of steps that sleep, that have a countdown, and whose message arrives twice.
SLOW, DELAYED, COPIED = 0.08, 0.007, 0.01
#: In seconds: for a step with a time limit; and the longest countdown, which outlasts a stall.
TIME_LIMIT, LONGEST_COUNTDOWN = 1, 150
#: How many items a loop has, and which of them goes wrong.
ITEMS, BAD_ITEM = 6, 4
#: The names in the diary of what is no step of a flow; and what an undo's name starts with.
HANDLER, POLL, UNDO = "on_end", "poll", "undo-"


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
    #: It is mended by that many resumes.
    times: int = 1
    countdown: float = 0
    copied: bool = False
    #: The trait of its undo, if it has one.
    undo: str = ""

    @property
    def is_limited(self):
        return self.trait.endswith("-limit")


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
    #: One of ``KINDS``.
    kind: str = "resume"
    #: It is sent by ``delay``, by ``start``, or by ``start`` with a ``key``, three times.
    sent_by: str = "delay"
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

    def result_of(self, name):
        return compute(name, self.inputs[name])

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
    """Each sending of a workflow is an edition, with ids of its own."""
    return f"w{number}-{name}-{edition}"


def generate(seed, count, longest=LONGEST_COUNTDOWN):
    return [_Maker(f"{seed}/{number}", longest).flow(number) for number in range(count)]


class _Maker:
    def __init__(self, seed, longest):
        self.random, self.names = random.Random(seed), iter("abcdefghijklmnop")
        self.longest = longest
        self.kind = self.pick({kind: share for kind, (share, _) in KINDS.items()})

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, share):
        return self.random.random() < share

    def flow(self, number):
        ways = {"delay": 6, "start": 3, "key": 1}
        # A cancel must find its run, and only ``start`` can ask for a roll-back.
        needed = {"cancel": {"key": 1}, "roll-back-by-itself": {"start": 3, "key": 1}}
        return Flow(number, self.tree(), self.kind, self.pick(needed.get(self.kind, ways)))

    def step(self):
        dice, trait, cancelled = self.random, self.pick(KINDS[self.kind][1]), self.kind == "cancel"
        slow = self.chance(0.3 if cancelled else SLOW)
        longest = min(self.longest, 5) if cancelled else self.longest
        delayed = self.chance(0.3 if cancelled else DELAYED)
        # A run with nothing to undo cannot be rolled back. A replacement takes the first 3 names.
        name = next(self.names)
        undoable = self.kind.startswith("roll-back") and (name in "ad" or self.chance(0.6))
        return Step(
            name,
            trait,
            # Two deliveries of a loop that overlap would both do its items.
            acks_late=self.chance(0.2) and not trait.startswith("loop"),
            nap=round(dice.uniform(0.1, 0.6), 2) if slow else 0,
            times=1 + self.chance(0.25),
            countdown=round(longest * dice.uniform(0.1, 1), 1) if delayed else 0,
            copied=self.chance(COPIED),
            undo=self.pick(UNDO_TRAITS) if undoable else "",
        )

    def steps(self, least, most):
        return [self.step() for _ in range(self.random.randint(least, most))]

    def chord(self, *first):
        return ["chord", *first, *self.steps(2 - len(first), 3 - len(first)), self.step()]

    def fan(self):
        """A chord whose body is a group."""
        return ["chord", *self.steps(2, 2), ["group", *self.steps(2, 3)]]

    def replacing(self):
        first = replace(self.step(), trait="replaces", undo="")
        middle = self.step()
        # An allowed step cannot be told from the step whose id it takes.
        last = replace(self.step(), heir_of=first.name, trait="plain", undo="")
        return ["replace", first, middle, last]

    def tree(self):
        shapes = [
            (110, self.step),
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
