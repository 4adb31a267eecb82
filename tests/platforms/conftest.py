import pytest

from lab.matrix import Matrix, Outcomes


@pytest.fixture(scope="class")
def outcomes(request, lab):
    """For a subclass of ``lab.platforms.MatrixTests``."""
    matrix = Matrix(lab, only=request.cls.cells)
    matrix.run_on_workers()
    return Outcomes(matrix)
