"""Workflows end and resume when messages and results are pickle or msgpack."""

import pytest

from lab import Lab
from lab.matrix import Matrix, Outcomes

pytestmark = pytest.mark.worker


@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.parametrize("name", ["pickle", "msgpack"])
def test_every_shape_ends_and_resumes(servers, name):
    settings = {"task_serializer": name, "result_serializer": name, "accept_content": [name]}
    with Lab(*servers("redis"), **settings) as lab:
        lab.worker()
        matrix = Matrix(lab, ["own_init", "stop", "unserialisable"])
        for cell in [*matrix.healthy.values(), *matrix.cells.values()]:
            cell.submit()
        for cell, error in Outcomes(matrix).errors.items():
            raise AssertionError(cell) from error
