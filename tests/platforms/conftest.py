import os

import pytest

from lab.matrix import Matrix, Outcomes
from support.moto import Moto


@pytest.fixture(scope="class")
def outcomes(request, lab):
    """For a subclass of ``lab.platforms.MatrixTests``."""
    matrix = Matrix(lab, only=request.cls.cells)
    matrix.run_on_workers()
    return Outcomes(matrix)


@pytest.fixture(scope="module")
def moto():
    with Moto() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server
