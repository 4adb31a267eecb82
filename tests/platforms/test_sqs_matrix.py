"""The matrix on SQS's standard and FIFO queues."""

import pytest

from lab import Lab
from lab.matrix import FAULTS
from lab.platforms import MatrixTests, cells
from lab.rig import Case


class GroupedCase(Case):
    def task(self, *args, **kwargs):
        return super().task(*args, **kwargs).set(MessageGroupId=self.name)


class FifoLab(Lab):
    """Each workflow has a group of its own, since a group's messages wait for each other."""

    def case(self, label="case"):
        return GroupedCase(self, super().case(label).name)


@pytest.fixture(scope="module", params=["celery", "celery.fifo"], ids=["standard", "fifo"])
def lab(request, servers, moto):
    # So short that a message which waits in a busy worker is delivered again.
    options = moto.options(visibility_timeout=5)
    kind = Lab
    if request.param.endswith(".fifo"):
        # moto's long poll does not wake when a group comes free.
        kind, options["wait_time_seconds"] = FifoLab, 0
    settings = {"task_default_queue": request.param, "broker_transport_options": options}
    with kind(moto.url, servers("redis")[1], **settings) as lab:
        yield lab


@pytest.mark.expects_log("This broker has no broadcast")
class TestMatrix(MatrixTests):
    cells = cells([fault for fault in FAULTS if fault not in ("revoked", "terminated")])
