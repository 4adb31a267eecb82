"""Every shape with every fault, on real workers: it ends, says why, and resumes."""

import pytest

from lab import Lab
from lab.matrix import Matrix, Outcomes
from lab.platforms import MatrixTests, cells

SETUPS = ["redis", "postgres", "sqlite", "rabbitmq+redis"]


@pytest.fixture(scope="module", params=SETUPS)
def outcomes(request, servers):
    with Lab(*servers(request.param)) as lab:
        matrix = Matrix(lab)
        matrix.run_on_workers()
        yield Outcomes(matrix)


class TestMatrix(MatrixTests):
    cells = cells(whole=True)
