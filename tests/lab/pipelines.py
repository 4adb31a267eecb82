"""Every sequence of up to four stages, held to the reference interpreter in ``lab.shapes``."""

import itertools
from contextlib import contextmanager
from functools import partial

import pytest
from celery import chain
from celery.exceptions import ChordError
from celery.result import GroupResult

from lab import Boom, shapes
from lab.shapes import Chain, Chord, Group

STAGES = {
    "task": lambda n: f"a{n}",
    "group": lambda n: Group(f"a{n}", f"b{n}"),
    "chain": lambda n: Chain(f"a{n}", f"b{n}"),
    "chord": lambda n: Chord((f"a{n}", f"b{n}"), f"c{n}"),
    "fan": lambda n: Chord((f"a{n}", f"b{n}"), Group(f"c{n}", f"d{n}")),
}
LINKS = {"|": shapes.piped, "chain": chain}
#: Given any option, ``chain`` leaves its steps as they are until it is sent.
UNFOLDED = {"chain with options": partial(chain, shadow=None)}
SEQUENCES = [kinds for n in (1, 2, 3, 4) for kinds in itertools.product(STAGES, repeat=n)]


def shape_of(kinds):
    return Chain(*(STAGES[kind](number) for number, kind in enumerate(kinds)))


def faults_of(kinds):
    """``None``, and a step of each stage. Over all the sequences, each step has its turns."""
    turn = SEQUENCES.index(kinds)
    stages = map(shapes.names, shape_of(kinds))
    return [None, *(names[(turn + n) % len(names)] for n, names in enumerate(stages))]


def leaves(result):
    if isinstance(result, GroupResult):
        return [leaf for member in result.results for leaf in leaves(member)]
    return [result]


class Trial:
    """One workflow, whose steps get their ids from Celery. ``bad`` names the step that fails."""

    def __init__(self, lab, shape, link, bad=None):
        self.lab, self.shape, self.link, self.bad = lab, shape, link, bad
        self.case = lab.case()
        self.inputs, self.value = shapes.interpret(shape)
        self.canvas = shapes.build(self.case, shape, self.step, link=(LINKS | UNFOLDED)[link])

    def step(self, name):
        fault = {"fault": "exception"} if name == self.bad else {}
        return self.case.task("step", name=name, **fault)

    @contextmanager
    def named(self):
        try:
            yield
        except (Exception, pytest.fail.Exception) as error:
            about = f"{self.shape}, linked by {self.link}, failing at {self.bad}"
            raise AssertionError(about) from error

    def send(self):
        self.result = self.canvas.delay()
        self.finals = [leaf.id for leaf in leaves(self.result)]

    def check_started(self, names):
        """A step's inputs spell out all that came before it, so they also show the order."""
        seen = sorted((start["name"], start["inputs"]) for start in self.case.events("start"))
        assert seen == sorted((name, self.inputs[name]) for name in names)

    def check_failed(self):
        if not self.bad:
            return
        run = self.lab.ended(self.finals[0])
        reached, _ = shapes.started(self.shape, {self.bad})
        self.check_started(reached)
        assert (run.state, run.cause.error.type) == ("failed", "Boom"), run
        assert run.counts.get("succeeded", 0) == len(reached) - 1, run
        assert set(run.counts) <= {"succeeded", "failed", "skipped"}, run
        assert all(leaf.ready() for leaf in leaves(self.result))
        with pytest.raises((Boom, ChordError), match="it broke"):
            self.result.get(timeout=30)

    def resume(self):
        if self.bad:
            self.case.mend()
            self.result = self.lab.resume(self.finals[0])

    def check_succeeded(self):
        run = self.lab.ended(self.finals[0])
        self.check_started([*self.inputs, *filter(None, [self.bad])])
        assert (run.state, run.counts) == ("succeeded", {"succeeded": len(self.inputs)}), run
        assert [leaf.id for leaf in leaves(self.result)] == self.finals
        assert self.result.get(timeout=30) == self.value


def run_all(trials):
    for stage in (Trial.send, Trial.check_failed, Trial.resume, Trial.check_succeeded):
        for trial in trials:
            with trial.named():
                stage(trial)
