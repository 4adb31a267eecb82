"""The pytest plugin. It imports Celery only for a test that asks for one of its fixtures."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from failwell.testing.worker import Worker

_HOW = (
    "Name your app in pytest's configuration (failwell_app = proj.celery:app), or define a "
    "failwell_app fixture that returns it."
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("failwell_app", "the Celery app for failwell_worker, as for `celery -A`")


@pytest.fixture
def failwell_app(request: pytest.FixtureRequest) -> Any:
    """The app that ``failwell_worker`` serves. Override it to choose another."""
    from celery import current_app
    from celery.app.utils import find_app

    from failwell.adapters import compat

    if name := request.config.getini("failwell_app"):
        try:
            return find_app(name)
        except (ImportError, AttributeError) as error:
            problem = f"failwell_app is {name!r}, which names no Celery app ({error})."
    elif "celery_app" in request.fixturenames:
        return request.getfixturevalue("celery_app")
    else:
        app = compat.unproxied(current_app)
        if getattr(getattr(app, "failwell_context", None), "installed", False):
            return app
        problem = f"Celery's current app, {app.main!r}, has not been given to failwell.install."
    pytest.fail(f"{problem} {_HOW}", pytrace=False)


@pytest.fixture
def failwell_worker(failwell_app: Any) -> Iterator["Worker"]:
    """A ``failwell.testing.Worker`` that runs tasks in the test's own thread."""
    from failwell.testing import Worker

    with Worker(failwell_app) as worker:
        yield worker
