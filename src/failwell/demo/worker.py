"""The demo's worker process, from both sides. It cannot outlive the demo, however that ends."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import billiard
from celery.signals import worker_ready

from failwell.demo.job import Job
from failwell.demo.servers import Setup, make_app
from failwell.demo.world import World

# Not -m, which would let a celery.py in the current folder stand in for Celery.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from failwell.demo.worker import serve; serve()"
)
_SETUP = "FAILWELL_DEMO"
_OPTIONS = (
    "--concurrency=2",
    "--hostname=demo@%h",
    "--loglevel=WARNING",
    *(f"--without-{chatter}" for chatter in ("gossip", "mingle", "heartbeat")),
)


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._folder = Path(setup.folder)
        with (self._folder / "worker.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START],
                # In the environment, because URLs hold passwords and anyone can read arguments.
                env=os.environ | {_SETUP: json.dumps(asdict(setup)), "TMPDIR": setup.folder},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Out of Ctrl-C's reach, so that it ends when the demo says so.
                start_new_session=True,
            )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(subprocess.TimeoutExpired):
            # One that is still starting is not listening yet.
            self._process.communicate(b"\n", timeout=3 if self.is_ready() else 0.3)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_ready(self) -> bool:
        return (self._folder / "ready").exists()

    def log(self) -> str:
        return (self._folder / "worker.log").read_text(errors="replace")


def serve() -> None:
    setup = Setup(**json.loads(os.environ[_SETUP]))
    folder = Path(setup.folder)
    threading.Thread(target=_end_with_the_demo, args=(folder,), daemon=True).start()
    app = make_app(setup)
    Job(app, World(folder))
    worker_ready.connect(lambda **_: (folder / "ready").touch(), weak=False)
    app.worker_main(["--quiet", "worker", *_OPTIONS])


def _end_with_the_demo(folder: Path) -> None:
    """Not a warm shutdown, which takes seconds and has no work worth waiting for."""
    told = os.read(0, 1)
    try:
        # Waited for here, since a container may have no init to do it.
        for child in billiard.active_children():
            with suppress(OSError):
                os.kill(child.pid, signal.SIGKILL)
                os.waitpid(child.pid, 0)
        if not told:  # The demo was killed, and cannot tidy up.
            # Moved first, or this worker's other threads could make their files again.
            shutil.rmtree(folder.rename(f"{folder}-gone"), ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)
