"""Healthy workflows, in every shape that plain Celery runs properly."""

import random
from dataclasses import dataclass, replace

from chaos import flows
from chaos.flows import Flow


@dataclass(frozen=True)
class Step(flows.Step):
    """Its trait is plain, retries or replaces."""

    countdown: float = 0
    #: The queue of one worker, in place of the one that all share.
    queue: str = ""
    #: It waits in its body until this gate opens.
    gate: str = ""


@dataclass(frozen=True)
class Order:
    """A workflow, and how to send it."""

    flow: Flow
    #: Its sender has no failwell.
    plain_sender: bool = False
    #: More than once means that it is frozen, and sent again each time that it has ended.
    times: int = 1
    #: A gate that is shut while it is being sent.
    gate: str = ""

    @property
    def attempts(self):
        """How often each step runs for one sending, retries included."""
        return {name: 1 + (step.trait == "retries") for name, step in self.flow.steps.items()}


def generate(seed, count):
    return [_Maker(f"twin/{seed}/{number}").order(number) for number in range(count)]


class _Maker:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), iter("abcdefghijklmnop")
        self.gate = ""

    def chance(self, share):
        return self.random.random() < share

    def step(self):
        return Step(
            next(self.names),
            trait="retries" if self.chance(0.05) else "plain",
            acks_late=self.chance(0.2),
            nap=round(self.random.uniform(0.06, 0.5), 2) if self.chance(0.06) else 0,
            countdown=round(self.random.uniform(0.1, 1.5), 2) if self.chance(0.04) else 0,
            gate=self.gate,
        )

    def steps(self, least, most):
        return [self.step() for _ in range(self.random.randint(least, most))]

    def chain(self):
        return ["chain", *self.steps(2, 3)]

    def group(self):
        return ["group", *self.steps(2, 3)]

    def chord(self):
        return ["chord", *self.steps(2, 3), self.step()]

    def replaced_by(self, make):
        return ["replace", replace(self.step(), trait="replaces"), make()]

    def order(self, number):
        step, chain, group, chord = self.step, self.chain, self.group, self.chord
        simple = [(44, step), (24, chain), (7, group), (8, chord)]
        nested = [
            (2, lambda: ["chain", step(), chord(), step()]),
            (1, lambda: ["chain", step(), group()]),
            (1, lambda: ["chain", group(), step()]),
            (1, lambda: ["group", chain(), step()]),
            (1, lambda: ["chord", chain(), step(), step()]),
            (1, lambda: ["chord", chord(), step(), step()]),
            (1, lambda: ["chord", step(), step(), chain()]),
            (1, lambda: self.replaced_by(step)),
            (2, lambda: ["chain", self.replaced_by(chain), step()]),
            (1, lambda: self.replaced_by(chord)),
            (2, lambda: ["chain", self.replaced_by(chord), step()]),
            (1, lambda: ["chord", self.replaced_by(chain), step(), step()]),
            (1, lambda: ["chord", self.replaced_by(chord), step(), step()]),
        ]
        # The first workflows are one of each kind, so that the shortest run has them all.
        kinds = [(make, False) for _, make in simple + nested] + [(m, True) for _, m in simple]
        if number < 2 * len(kinds):
            (make, again), plain_sender = kinds[number // 2], bool(number % 2)
        else:
            again = self.chance(0.04)
            weights, makers = zip(*(simple if again else simple + nested), strict=True)
            [make] = self.random.choices(makers, weights)
            plain_sender = self.chance(0.5 if again else 0.2)
        # On Redis, Celery does not count a member that ends while its chord is being sent again.
        self.gate = f"{number}-sent" if again else ""
        return Order(Flow(number, make()), plain_sender, 3 if again else 1, self.gate)
