"""Fetching Celery's canvas tests and running them on throwaway servers."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from support import Redis
from support.ports import HOST
from support.processes import Process, clean_environment

ROOT = Path(__file__).resolve().parents[2]
LOGS = ROOT / "build" / "upstream"

# Test name to "passed", "failed", "skipped" (expected failures too) or "not run".
Outcomes = dict[str, str]

_TESTS = "t/integration/test_canvas.py"
_PLUGINS = ("celery.contrib.pytest", "pytest_rerunfailures", "pytest_timeout", "upstream.plugin")
_PROGRESS_EVERY = 30


class Suite:
    """The tests of the installed Celery release, unpacked into `folder`."""

    def __init__(self, folder: Path, pytest_args: Sequence[str], processes: int) -> None:
        self._folder = folder
        self._pytest_args = pytest_args
        self._processes = processes

    def fetch(self) -> None:
        release = f"celery=={version('celery')}"
        _pip("download", "--no-binary=celery", f"--dest={self._folder}", release)
        [sdist] = self._folder.glob("celery-*.tar.gz")
        with tarfile.open(sdist) as archive:
            for member in archive:
                path = Path(*Path(member.name).parts[1:])
                # Not the sdist's copy of Celery, which would shadow the installed one.
                wanted = path.parts[:1] in (("t",), ("pyproject.toml",))
                if wanted and member.isfile() and ".." not in path.parts:
                    (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
                    (self._folder / path).write_bytes(archive.extractfile(member).read())
        # Beside the tests, so that it does not load itself into failwell's own test runs.
        _pip("install", f"--target={self._folder / 'extras'}", "pytest-rerunfailures>=16.1")

    def collect(self) -> list[str]:
        """Name the tests that the pytest arguments select."""
        outcomes = self._folder / "collected.jsonl"
        outcomes.unlink(missing_ok=True)
        with Redis() as redis, self._pytest(redis, outcomes, "--collect-only") as process:
            while process.alive():
                time.sleep(0.1)
        if process.returncode:
            raise SystemExit(f"{process.log()}\nCould not collect any of Celery's tests.")
        return list(_read(outcomes))

    def run(self, tests: Sequence[str], *, with_failwell: bool) -> Outcomes:
        """Deal `tests` out to processes with a Redis each: the suite uses fixed keys and queues."""
        label = "failwell" if with_failwell else "plain"
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        options = ["--with-failwell"] if with_failwell else []
        processes = []

        def outcomes() -> Outcomes:
            return dict.fromkeys(tests, "not run") | _read(*folder.glob("*.jsonl"))

        with ExitStack() as stack:
            for index in range(min(self._processes, len(tests))):
                share = folder / f"{index}.json"
                share.write_text(json.dumps(tests[index :: self._processes]))
                redis = stack.enter_context(Redis())
                process = self._pytest(
                    redis, share.with_suffix(".jsonl"), f"--share={share}", *options
                )
                stack.enter_context(process)
                stack.callback(_save_log, process, LOGS / f"{label}-{index + 1}.log")
                processes.append(process)
            next_report = time.monotonic() + _PROGRESS_EVERY
            while any(process.alive() for process in processes):
                time.sleep(0.2)
                if time.monotonic() > next_report:
                    print(f"  {tally(outcomes())}", flush=True)
                    next_report += _PROGRESS_EVERY
        return outcomes()

    def _pytest(self, redis: Redis, outcomes: Path, *options: str) -> Process:
        env = clean_environment("CELERY_", "PYTEST_") | {
            # Each of these falls back to a default port if it is left out.
            "TEST_BROKER": redis.url,
            "TEST_BACKEND": redis.url,
            "REDIS_HOST": HOST,
            "REDIS_PORT": str(redis.port),
            "CELERY_BROKER_URL": redis.url,  # For Celery's fallback app.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tools"), str(self._folder / "extras")]),
            "PYTHONUNBUFFERED": "1",
        }
        command = [
            *(sys.executable, "-m", "pytest", _TESTS, "--verbose", "--tb=short"),
            *(word for plugin in _PLUGINS for word in ("-p", plugin)),
            "--timeout=300",  # The suite's own limit, which it puts on only some of its tests.
            f"--outcomes={outcomes}",
            *options,
            *self._pytest_args,
        ]
        return Process("pytest", command, env=env, cwd=self._folder)


def tally(outcomes: Outcomes) -> str:
    ended = list(outcomes.values())
    kinds = ("passed", "failed", "skipped", "not run")
    return ", ".join(f"{ended.count(kind)} {kind}" for kind in kinds if kind in ended)


def _pip(command: str, *args: str) -> None:
    pip = [sys.executable, "-m", "pip", command, "--no-deps", *args]
    done = subprocess.run(pip, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}\npip {command} failed.")


def _read(*paths: Path) -> Outcomes:
    # The piece after the last newline is empty, or still being written.
    return dict(json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1])


def _save_log(process: Process, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(process.log())
