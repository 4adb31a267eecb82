"""``install`` attaches to one app, at any time, and touches nothing else."""

import pickle
import subprocess
import sys

import pytest
from celery import Celery, Task
from celery.exceptions import ImproperlyConfigured

import failwell


def new_app():
    return Celery("one", broker="memory://", backend="cache+memory://", set_as_current=False)


def add_stopper(app, **options):
    @app.task(name="stopper", shared=False, **options)
    def stopper():
        raise failwell.Stop("enough")

    return stopper


def headers_sent(app, task):
    task.apply_async(queue="spy")
    with app.connection() as connection, connection.SimpleQueue("spy") as queue:
        message = queue.get(timeout=5)
        message.ack()
        return message.headers


@pytest.mark.parametrize("when", ["before", "after", "after use", "twice"])
def test_it_works_whenever_it_is_called(when):
    app = new_app()
    if when in ("before", "twice"):
        failwell.install(app)
    task = add_stopper(app)
    if when == "after use":
        assert "failwell" not in headers_sent(app, task)
    failwell.install(app)
    assert task.apply().state == "REVOKED"
    assert headers_sent(app, task)["failwell"].startswith("1|")


def test_it_reads_no_settings():
    app = Celery("late", set_as_current=False)
    failwell.install(app)
    assert (app.configured, app.finalized) == (False, False)


def test_another_app_is_left_alone():
    failwell.install(new_app())
    other = new_app()
    task = add_stopper(other)
    with pytest.raises(failwell.Stop):
        task.apply()
    assert "failwell" not in headers_sent(other, task)


def test_it_opens_no_connection_and_imports_no_heavy_library():
    program = """
import sys
def refuse(event, args):
    assert not event.startswith(("socket.connect", "sqlite3.connect")), event
sys.addaudithook(refuse)
import celery, failwell
failwell.install(celery.Celery("x", broker="memory://", backend="db+sqlite:///never.db"))
print(sorted({"sqlalchemy", "rich", "flask", "redis"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert done.stdout.strip() == b"[]"


def test_a_result_still_pickles():
    app = new_app()
    failwell.install(app)
    assert b"failwell" not in pickle.dumps(app.AsyncResult("some-id"))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="your Celery app"):
        failwell.install("proj.celery")
    app = new_app()
    failwell.install(app)
    with pytest.raises(ImproperlyConfigured, match="stop_on of stopper"):
        add_stopper(app, stop_on=42, lazy=False)
    task = add_stopper(new_app())
    with pytest.raises(ValueError, match="not a run state"):
        failwell.on_end(task.s(), task.s(), when="broken")
    with pytest.raises(TypeError, match="needs a signature"):
        failwell.allow_failure(task)
    with pytest.raises(ValueError, match="level"):
        failwell.Stop("why", level="loud")


def test_a_registered_class_is_bound_to_its_app():
    class Mine(Task):
        name = "mine"

    app = new_app()
    failwell.install(app)
    app.conf.task_annotations = {"mine": {"time_limit": 7}}
    app.register_task(Mine())
    assert (Mine().app, Mine.time_limit, app.tasks["mine"].time_limit) == (app, 7, 7)
