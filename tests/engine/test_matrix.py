"""Every shape with every fault, on real workers: it ends, says why, and resumes."""

import pytest
from celery import chord
from celery.backends.redis import RedisBackend

from lab import Lab
from lab.matrix import FAULTS, Matrix, Outcomes
from lab.shapes import SHAPES

pytestmark = [
    pytest.mark.worker,
    pytest.mark.timeout(400),
    # Celery 5.7 catches this one itself.
    pytest.mark.expects_log(r"^Errback lab\.errback raised .*the errback broke"),
    pytest.mark.expects_log(
        "stopped: access revoked", "stopped: AccessRevoked: by the user", r"is lost: \S+ died"
    ),
]

SETUPS = ["redis", "postgres", "sqlite", "rabbitmq+redis"]


@pytest.fixture(scope="module", params=SETUPS)
def outcomes(request, servers):
    with Lab(*servers(request.param)) as lab:
        matrix = Matrix(lab)
        matrix.run_on_workers()
        yield Outcomes(matrix)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", ["ends", "resumes"])
def test_cell(outcomes, stage, fault, shape):
    outcomes.check(stage, shape, fault)


def test_no_chord_is_left_waiting(outcomes):
    """But for one that never can join, which shows that such a chord would be found."""
    lab, worker = outcomes.matrix.lab, outcomes.matrix.worker
    case = lab.case()
    stuck = chord([case.step("a"), case.step("X").set(queue="nobody")], case.step("b")).delay()
    lab.seen(case.id("a"), lambda run: case.states(run)["a"] == "succeeded")
    # A worker that stops gives back what it holds, so no poll can be missed between two turns.
    worker.stop(60)
    assert worker.returncode == 0
    assert polled_groups(lab) | counted_groups(lab) == {stuck.parent.id}


def polled_groups(lab):
    found = set()
    with lab.app.connection() as connection:
        for name in ("celery", "doomed"):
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
