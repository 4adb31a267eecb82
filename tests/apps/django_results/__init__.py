"""The lab under Django, with django-celery-results.

A process can configure Django only once, so the ``cases_*`` modules run in a pytest of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2]


def run_cases(module, *args, **env):
    cases = Path(__file__).with_name(f"cases_{module}.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=8"]
    command += ["-p", "no:cacheprovider", "--disable-warnings", str(cases), *args]
    env = (
        os.environ
        | {"DJANGO_SETTINGS_MODULE": "apps.django_results.settings", "PYTHONPATH": str(TESTS)}
        | env
    )
    done = subprocess.run(command, env=env, cwd=TESTS, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
