"""An app that has no SQLAlchemy, or one that is too old for a journal."""

import os
import subprocess
import sys

import pytest
from celery import chord

from lab import Lab
from support import Worker

pytestmark = pytest.mark.worker

#: Stands before the real package, and leaves a file if anything so much as tries it.
ABSENT = """
open(__file__ + ".tried", "w").close()
raise ModuleNotFoundError("No module named 'sqlalchemy'", name="sqlalchemy")
"""
ADVICE = "pip install 'failwell[sql]'"
COMMAND_LINE = "from failwell.cli import main; main()"
FIND_JOURNAL = "from lab.app import app; print(app.failwell_context.journal.location.label)"


@pytest.fixture
def absent(tmp_path):
    (tmp_path / "sqlalchemy.py").write_text(ABSENT)
    return tmp_path


@pytest.fixture
def too_old():
    return os.environ.get("SQLALCHEMY_1_4") or pytest.skip("`make test-oldest` installs 1.4")


def environment(lab, first, **settings):
    env = lab.environment(settings)
    return env | {"PYTHONPATH": f"{first}{os.pathsep}{env['PYTHONPATH']}"}


def python(env, *args):
    command = [sys.executable, *args]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, check=False, timeout=90
    )
    return done.returncode, done.stdout + done.stderr


def django(database):
    settings = "apps.django_results.settings"
    return {"DJANGO_SETTINGS_MODULE": settings, "DJANGO_LAB_DATABASE": database}


def fail_and_resume(lab, env):
    lab.enter_context(Worker("lab.app", env=env))
    case = lab.case()
    result = chord([case.step("a"), case.step("X", "exception")], case.step("b")).delay()
    assert case.states(lab.ended(result)) == {"a": "succeeded", "X": "failed", "b": "skipped"}
    case.mend()
    code, said = python(env, "-c", COMMAND_LINE, "-A", "lab.app", "resume", result.id)
    assert code == 0, said
    assert lab.ended(result).state == "succeeded"
    assert result.get(timeout=30) == "b([a(), X()])"


def test_a_redis_journal_never_imports_it(servers, absent):
    with Lab(*servers("redis")) as lab:
        fail_and_resume(lab, environment(lab, absent))
    assert not (absent / "sqlalchemy.py.tried").exists()


def test_a_redis_journal_beside_djangos_database_never_imports_it(redis_server, absent):
    url = redis_server.fresh()
    with Lab(url) as lab:
        env = environment(lab, absent, result_backend="django-db", failwell_backend=url)
        program = f"import django; django.setup(); {FIND_JOURNAL}"
        assert python(env | django("postgresql://me@127.0.0.1:1/x"), "-c", program)[0] == 0
    assert not (absent / "sqlalchemy.py.tried").exists()


def test_a_redis_journal_works_beside_results_that_are_stored_with_1_4(servers, too_old):
    broker, backend = servers("sqlite")
    with Lab(broker, backend, failwell_backend=broker) as lab:
        fail_and_resume(lab, environment(lab, too_old))


@pytest.mark.parametrize("found_in", ["setting", "django", "results"])
def test_a_worker_whose_journal_needs_it_names_the_extra(request, tmp_path, found_in):
    first = request.getfixturevalue("too_old" if found_in == "results" else "absent")
    database = f"sqlite:///{tmp_path}/db"
    settings = {
        "setting": {"failwell_backend": database},
        "django": {"result_backend": "django-db"},
        "results": {"result_backend": f"db+{database}"},
    }
    with Lab("memory://") as lab:
        env = environment(lab, first, **settings[found_in])
        env |= django(database) if found_in == "django" else {}
        code, said = python(env, "-m", "celery", "-A", "lab.app", "worker")
    assert code != 0
    assert ADVICE in said
    assert ("SQLAlchemy 2, not 1.4." in said) == (found_in == "results")


@pytest.mark.expects_log(r"failwell\[sql\]")
def test_a_process_that_lacks_it_still_publishes(redis_server, absent):
    program = """
from celery import group
from lab.app import app
step = app.signature("lab.step", kwargs={"case": "c", "name": "a"})
step.delay(), group(step, step.clone()).delay()
with app.connection() as connection:
    print("queued", connection.default_channel.client.llen("celery"))
"""
    with Lab(redis_server.fresh()) as lab:
        env = environment(lab, absent, failwell_backend=f"sqlite:///{absent}/db")
        code, said = python(env, "-c", program)
    assert (code, "queued 3" in said) == (0, True), said


@pytest.mark.parametrize(
    "args", [("-c", COMMAND_LINE, "demo"), ("-c", "from failwell.testing import Worker")], ids=str
)
def test_the_demo_and_the_test_worker_name_the_extra(absent, args):
    code, said = python({"PYTHONPATH": str(absent)}, *args)
    assert code != 0
    assert said.splitlines()[-1].endswith(ADVICE)


def test_results_on_another_driver_name_the_extra(tmp_path):
    (tmp_path / "psycopg.py").write_text("raise ModuleNotFoundError('No psycopg')")
    program = """
import celery, failwell
app = celery.Celery(broker="memory://", backend="db+postgresql+pg8000://me@127.0.0.1:1/x")
app.conf.database_create_tables_at_setup = False
failwell.install(app)
assert app.failwell_context.journal is None
"""
    code, said = python({"PYTHONPATH": str(tmp_path)}, "-c", program)
    assert (code, "pip install 'failwell[postgres]'" in said) == (0, True), said
