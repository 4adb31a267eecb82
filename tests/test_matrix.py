"""Every shape with every fault, on real workers: it ends, says why, and resumes."""

import pytest

from lab import Lab
from lab.matrix import FAULTS, Matrix
from lab.shapes import SHAPES

pytestmark = [
    pytest.mark.worker,
    pytest.mark.timeout(400),
    pytest.mark.expects_log(
        "stopped: access revoked", "stopped: AccessRevoked: by the user", r"is lost: \S+ died"
    ),
]

SETUPS = ["redis", "postgres", "sqlite", "rabbitmq+redis"]


class Outcomes:
    """Checks every cell before any is resumed, and keeps what each check raised."""

    def __init__(self, matrix):
        self.matrix, self.errors = matrix, {}
        elsewhere = matrix.lab.new_app()
        self.each("ends", lambda cell: cell.check(elsewhere))
        for cell in matrix.healthy.values():
            assert matrix.lab.ended(cell.result).state == "succeeded"
        limited = {key for key in matrix.cells if key[1].endswith("_limit")}
        # Those with a time limit go apart, or the crowd could make a mended step overrun it.
        for keys in (matrix.cells.keys() - limited, *([key] for key in sorted(limited))):
            self.each("resumes", lambda cell: cell.resume(), keys)
            self.each("resumes", lambda cell: cell.check_resumed(), keys)

    def each(self, stage, check, keys=None):
        for key, cell in self.matrix.cells.items():
            if keys is not None and key not in keys:
                continue
            try:
                if (stage, *key) not in self.errors:
                    check(cell)
            except (Exception, pytest.fail.Exception) as error:
                self.errors[(stage, *key)] = error
                # Many hung cells must not take an hour to say so.
                self.matrix.lab.patience = max(1, self.matrix.lab.patience // 2)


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
    if error := outcomes.errors.get((stage, shape, fault)):
        raise error


def test_no_chord_unlock_is_left_polling(outcomes):
    inspect = outcomes.matrix.lab.app.control.inspect([outcomes.matrix.worker.name], timeout=30)
    for held in (inspect.scheduled(), inspect.reserved(), inspect.active()):
        assert "chord_unlock" not in str(held)
        assert outcomes.matrix.worker.name in held


def test_failwell_logged_no_error_of_its_own(outcomes):
    log = outcomes.matrix.worker.log()
    assert not [line for line in log.splitlines() if "Could not" in line or "failwell's" in line]
