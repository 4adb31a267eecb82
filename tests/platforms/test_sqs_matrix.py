"""The matrix on SQS's standard and FIFO queues."""

import pytest

from lab import Lab
from lab.matrix import FAULTS
from lab.platforms import MatrixTests, cells


@pytest.fixture(scope="module", params=["celery", "celery.fifo"], ids=["standard", "fifo"])
def lab(request, servers, moto):
    # So short that a message which waits in a busy worker is delivered again.
    options = moto.options(visibility_timeout=5)
    settings = {"task_default_queue": request.param, "broker_transport_options": options}
    with Lab(moto.url, servers("redis")[1], **settings) as lab:
        yield lab


@pytest.mark.expects_log("This broker has no broadcast")
class TestMatrix(MatrixTests):
    cells = cells([fault for fault in FAULTS if fault not in ("revoked", "terminated")])
