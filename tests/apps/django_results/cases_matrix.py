"""Every shape with every fault, and its resume, where django-celery-results counts the chords."""

import pytest

from apps.django_results.rig import django_lab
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


@pytest.fixture(scope="module")
def outcomes():
    with django_lab() as lab:
        matrix = Matrix(lab)
        matrix.run_on_workers()
        yield Outcomes(matrix)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", ["ends", "resumes"])
def test_cell(outcomes, stage, fault, shape):
    outcomes.check(stage, shape, fault)


def test_no_chord_counter_is_left(outcomes):
    from django_celery_results.models import ChordCounter

    assert list(ChordCounter.objects.values_list("group_id", "count")) == []


def test_failwell_logged_no_error_of_its_own(outcomes):
    log = outcomes.matrix.worker.log()
    assert not [line for line in log.splitlines() if "Could not" in line or "failwell's" in line]
