"""The matrix on RabbitMQ's quorum queues, where a countdown waits in the broker."""

import pytest

from lab import Lab
from lab.platforms import MatrixTests, polled_groups
from lab.rig import Case
from lab.versions import needs_celery
from support import wait_for

QUORUM = {
    "task_default_queue_type": "quorum",
    "task_default_exchange_type": "topic",
    "task_create_missing_queue_type": "quorum",
    "task_create_missing_queue_exchange_type": "topic",
    "broker_transport_options": {"confirm_publish": True},
    # Celery cannot delay a message natively for less.
    "result_chord_retry_interval": 1,
}


class DelayedCase(Case):
    def step(self, name, *args, **kwargs):
        signature = super().step(name, *args, **kwargs)
        return signature.set(countdown=1) if name == "X" else signature


class DelayingLab(Lab):
    """The step that goes wrong comes through the delay queues, as does each poll of a chord."""

    def case(self, label="case"):
        return DelayedCase(self, super().case(label).name)


@pytest.fixture(scope="module")
def lab(servers):
    needs_celery((5, 6), "a setting to make a missing queue a quorum queue")
    with DelayingLab(*servers("rabbitmq+sqlite"), **QUORUM) as lab:
        yield lab


class TestMatrix(MatrixTests):
    def test_the_steps_were_delayed_natively(self, outcomes):
        [start] = outcomes.matrix.healthy["alone"].case.events("start")
        assert start["queue"] == "0." * 27 + "1.celery"

    def waiting_chords(self, lab):
        found = set()

        def all_have_come():
            with lab.app.connection() as connection:
                shortest = connection.default_channel.queue_declare("celery_delayed_0", True)
            found.update(polled_groups(lab))
            return found and not shortest.message_count

        wait_for(all_have_come, what="the polls to leave their delay queue")
        return found
