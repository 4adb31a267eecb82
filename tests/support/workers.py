"""A real Celery worker in a process of its own."""

import os
import sys
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from support.logs import tapped
from support.processes import Process, clean_environment

_TESTS = Path(__file__).resolve().parents[1]
_CHATTER = ("gossip", "mingle", "heartbeat")


class Worker(Process):
    """Runs `celery -A app_module worker`, and returns once the worker is ready.

    The app must name its broker, usually from a variable in `env`: with none, Celery would try
    the default port. `enable` turns on any of "gossip", "mingle" and "heartbeat", which are off
    because they slow the start. Readiness is read from the log, so `args` may lower the log
    level to DEBUG but not raise it.

    Leaving the `with` block kills the worker, because even an idle one can take ten seconds over
    a warm shutdown. Call `stop()` for that.
    """

    def __init__(
        self,
        app_module: str,
        env: Mapping[str, str] | None = None,
        pool: str = "prefork",
        concurrency: int = 2,
        args: Sequence[str] = (),
        cwd: Path | str | None = None,
        *,
        enable: Collection[str] = (),
        name: str | None = None,
    ) -> None:
        name = name or f"worker-{uuid.uuid4().hex[:8]}@test"
        command = [
            *(sys.executable, "-m", "celery", "-A", app_module, "worker"),
            f"--hostname={name}",
            f"--pool={pool}",
            f"--concurrency={concurrency}",
            "--loglevel=INFO",
            *(f"--without-{feature}" for feature in _CHATTER if feature not in enable),
            *args,
        ]
        super().__init__(name, command, env=tapped(_environment(env or {}), name), cwd=cwd)
        self.wait_until_ready(f"{name} ready.")


def _environment(extra: Mapping[str, str]) -> dict[str, str]:
    env = {
        **clean_environment("CELERY_"),
        "C_FORCE_ROOT": "1",  # Celery refuses pickle as root, and CI runs as root.
        "PYTHONUNBUFFERED": "1",
        **extra,
    }
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(_TESTS)]))
    return env
