"""The matrix's tests, for any platform.

A file of ``tests/platforms`` gives a platform its ``lab`` and its tests::

    @pytest.fixture(scope="module")
    def lab(servers):
        with Lab(*servers("mysql")) as lab:
            yield lab

    class TestMatrix(MatrixTests):
        pass

They run a sample of the cells, or all of them if ``WHOLE_MATRIX`` is set.
"""

import itertools
import os
import random

import pytest
from celery import chord
from celery.backends.redis import RedisBackend

from lab.matrix import FAULTS, queues_of
from lab.shapes import SHAPES


def cells(faults=FAULTS, whole=None):
    """As pairs of shape and fault. A sample has each shape and each fault, and never changes."""
    if whole or os.environ.get("WHOLE_MATRIX"):
        return [(shape, fault) for fault in faults for shape in SHAPES]
    shapes = list(SHAPES)
    random.Random(1).shuffle(shapes)
    pairs = zip(itertools.cycle(shapes), itertools.cycle(faults))
    return list(itertools.islice(pairs, max(len(shapes), len(faults))))


@pytest.mark.worker
@pytest.mark.timeout(900)
# Celery 5.7 catches this one itself.
@pytest.mark.expects_log(r"^Errback lab\.errback raised .*the errback broke")
@pytest.mark.expects_log(
    "stopped: access revoked", "stopped: AccessRevoked: by the user", r"is lost: \S+ died"
)
class MatrixTests:
    cells = cells()

    def pytest_generate_tests(self, metafunc):
        if "fault" in metafunc.fixturenames:
            metafunc.parametrize(("fault", "shape"), [key[::-1] for key in self.cells])

    @pytest.mark.parametrize("stage", ["ends", "resumes"])
    def test_cell(self, outcomes, stage, fault, shape):
        outcomes.check(stage, shape, fault)

    def test_no_chord_is_left_waiting(self, outcomes):
        """But for one that never can join, which shows that such a chord would be found."""
        lab, worker = outcomes.matrix.lab, outcomes.matrix.worker
        case = lab.case()
        stuck = chord([case.step("a"), case.step("X").set(queue="nobody")], case.step("b")).delay()
        lab.seen(case.id("a"), lambda run: case.states(run)["a"] == "succeeded")
        # A worker that stops gives back what it holds, so no poll can be missed between two turns.
        worker.stop(60)
        assert worker.returncode == 0
        assert self.waiting_chords(lab) == {stuck.parent.id}

    def waiting_chords(self, lab):
        return polled_groups(lab) | counted_groups(lab)


def polled_groups(lab):
    found = set()
    with lab.app.connection() as connection:
        for name in queues_of(lab):
            queue = lab.app.amqp.queues[name](connection.default_channel)
            while message := queue.get(no_ack=True):
                if message.headers["task"] == "celery.chord_unlock":
                    found.add(message.decode()[0][0])
    return found


def counted_groups(lab):
    """Redis results have no polling task. They keep a chord's members and counts until it joins."""
    backend = lab.app.backend
    if not isinstance(backend, RedisBackend):
        return set()
    keys = backend.client.keys(backend.get_key_for_group("*", ".[jts]"))
    return {key.removeprefix(backend.group_keyprefix)[:-2].decode() for key in keys}
