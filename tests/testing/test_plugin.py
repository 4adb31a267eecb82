"""The pytest plugin, as it is installed, in suites of their own."""

import pytest

from apps.pytest_project import run_pytest

pytestmark = pytest.mark.worker

TEST = """
from proj import add, app

def test_add(failwell_worker):
    assert add.delay(1, 2).get() == 3
    assert failwell_worker.ran == ["proj.add"]
"""

FIXTURE = """
import pytest

@pytest.fixture
def failwell_app():
    return app
"""


def test_it_serves_the_current_app(tmp_path):
    assert "1 passed" in run_pytest(tmp_path, TEST, current=True)


def test_the_configuration_can_name_the_app(tmp_path):
    assert "1 passed" in run_pytest(tmp_path, TEST, "-o", "failwell_app=proj")


def test_a_fixture_can_name_the_app(tmp_path):
    assert "1 passed" in run_pytest(tmp_path, TEST + FIXTURE)


@pytest.mark.parametrize("args", [(), ("-o", "failwell_app=porj")])
def test_with_no_app_it_says_how_to_name_one(tmp_path, args):
    output = run_pytest(tmp_path, TEST, *args)
    assert "1 error" in output
    assert "define a failwell_app fixture" in output


def test_it_lives_beside_celerys_own_fixtures(tmp_path):
    test = """
    def one():
        return 1

    def test_ours(celery_app, failwell_worker):
        assert celery_app.task(one, name="one").delay().get() == 1
        assert failwell_worker.ran == ["one"]

    def test_celerys(celery_app, celery_worker):
        assert celery_app.tasks["celery.accumulate"].delay(2).get(60, interval=0.01) == [2]
    """
    assert "2 passed" in run_pytest(tmp_path, test, "-p", "celery.contrib.pytest")


def test_other_suites_import_next_to_nothing(tmp_path):
    test = """
    import sys

    def test_imports():
        watched = ("failwell", "celery", "kombu", "sqlalchemy")
        loaded = sorted(name for name in sys.modules if name.startswith(watched))
        assert loaded == ["failwell", "failwell.testing", "failwell.testing.plugin"]
    """
    assert "1 passed" in run_pytest(tmp_path, test)
