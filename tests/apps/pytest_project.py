"""A user's project with one task, whose tests run in a pytest of their own."""

import subprocess
import sys
from textwrap import dedent

from support.processes import clean_environment

APP = """
import celery, failwell
app = celery.Celery("proj", broker="memory://", set_as_current={current})
failwell.install(app)

@app.task
def add(a, b):
    return a + b
"""


def run_pytest(folder, test, *args, current=False):
    (folder / "proj.py").write_text(APP.format(current=current))
    (folder / "test_it.py").write_text(dedent(test))
    command = [sys.executable, "-m", "pytest", "-q", *args]
    env = clean_environment("CELERY_", "PYTEST_")
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr
