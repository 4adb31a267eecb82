"""The workflows that are measured, and how much of each a run takes."""

from collections.abc import Callable
from typing import NamedTuple

from celery import chain, chord


class Effort(NamedTuple):
    """What the command line asked for."""

    smoke: bool = False
    rounds_asked: int | None = None
    scale: float = 1.0

    def size(self, full, smoke):
        return smoke if self.smoke else max(smoke, round(full * self.scale))

    def rounds(self, usual):
        return self.rounds_asked or (1 if self.smoke else usual)


class Workload(NamedTuple):
    #: Makes one workflow for a side.
    make: Callable
    #: How many of its steps run.
    steps: int
    #: How many workflows a round has.
    count: int = 1

    def publish(self, side):
        for _ in range(self.count):
            self.make(side).delay()

    def run(self, side):
        return side.measure(lambda: self.publish(side), self.steps * self.count)


def chain_of(*names):
    return lambda side: chain(side.task(name) for name in names)


def noop_chain(length, count):
    return Workload(chain_of(*["noop"] * length), length, count)


def noop_chord(members):
    def make(side):
        return chord([side.task("noop") for _ in range(members)], side.task("noop"), app=side.app)

    return Workload(make, members + 1)


def failing_chord(members):
    """Every tenth member fails, so that work which is done for each failure has room to show."""

    def make(side):
        header = [side.task("noop" if number % 10 else "fragile") for number in range(members)]
        return chord(header, side.task("noop"), app=side.app)

    return Workload(make, members)
