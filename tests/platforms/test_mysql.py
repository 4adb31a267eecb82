"""MariaDB holds the results and the journal, which is found by itself beside RabbitMQ."""

import os

import pytest
from celery.signals import before_task_publish

from apps.django_results import run_cases
from lab import Lab
from lab.platforms import MatrixTests


@pytest.fixture(scope="module")
def lab(servers):
    from lab.unlocks import spare

    with Lab(*servers("rabbitmq+mysql"), imports=["lab.unlocks"]) as lab:
        lab.callback(before_task_publish.disconnect, spare, sender="celery.chord_unlock")
        yield lab


@pytest.mark.worker
def test_a_result_too_large_for_celerys_column_ends_its_chain(lab):
    case = lab.case()
    large = case.step("X").clone(args=("x" * 70_000,))
    with lab.worker(concurrency=1, args=["-Q", "celery"]):
        result = (large | case.step("b").set(queue="nobody")).on_error(case.errback()).delay()
        run = lab.ended(result)
        case.wait("errback")
    assert (run.state, run.cause.id) == ("failed", case.id("X"))
    assert "Data too long" in run.cause.error.traceback
    assert [case.result(name).state for name in "Xb"] == ["FAILURE", "FAILURE"]


class TestMatrix(MatrixTests):
    pass


if os.environ.get("WHOLE_MATRIX"):

    @pytest.mark.worker
    @pytest.mark.timeout(500)
    def test_django_celery_results(rabbitmq_server, mysql_server):
        urls = {
            "DJANGO_LAB_BROKER": rabbitmq_server.fresh(),
            "DJANGO_LAB_DATABASE": mysql_server.fresh(),
        }
        run_cases("database", "-k", "not keeps_no_django_connection", **urls)
