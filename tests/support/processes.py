"""A child process in a group of its own, which cannot outlive the process that started it."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import Any

from support.waiting import wait_for

# The shell leaves a watchdog in the group and then becomes the command. The watchdog waits on a
# pipe from us and kills the group when it closes, so nothing is left even if we get a SIGKILL.
# It is forked twice, so that it does not show up among the command's children.
_WITH_WATCHDOG = """
exec 3<&0 </dev/null
( trap '' HUP INT QUIT TERM USR1 USR2; { read _ <&3; kill -s KILL 0; } & )
exec "$@" 3<&-
"""


def clean_environment(*prefixes: str) -> dict[str, str]:
    """Our environment without the variables that could point a child at somebody's real server."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def forget_celery_environment() -> None:
    """Celery lets these outrank an app's own settings, which would send work to a real broker."""
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]


def _has_live_process(group: int) -> bool:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, _, its_group, *_ = (folder / "stat").read_bytes().rpartition(b") ")[2].split()
            if int(its_group) == group and state not in b"ZX":
                return True
    return False


class Process:
    """Starts `command` at once and keeps its output. `options` go to `subprocess.Popen`."""

    def __init__(self, name: str, command: Sequence[object], **options: Any) -> None:
        self.name = name
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by kill()
        self._final_log: str | None = None
        self._popen = subprocess.Popen(
            ["/bin/sh", "-c", _WITH_WATCHDOG, "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def returncode(self) -> int | None:
        return self._popen.poll()

    def alive(self) -> bool:
        return self.returncode is None

    def log(self) -> str:
        """Everything written to stdout and stderr so far. Still readable after the end."""
        if self._final_log is not None:
            return self._final_log
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_until_ready(self, *signs: str, timeout: float = 90) -> None:
        """Wait for one of `signs` in the log. Failing that, kill the group and show the log."""

        def ready() -> bool:
            if not self.alive():
                raise AssertionError(f"{self.name} exited with {self.returncode} while starting")
            log = self.log()
            return any(sign in log for sign in signs)

        try:
            wait_for(ready, timeout, f"{self.name} to be ready")
        except AssertionError as error:
            self.kill()
            raise AssertionError(f"{error}. Its log:\n{self.log()}") from None
        except BaseException:
            self.kill()
            raise

    def signal(self, sig: int, group: bool = False) -> None:
        """Signal the main process, or the whole group. Does nothing once they are gone."""
        if not group:
            self._popen.send_signal(sig)
        elif self._final_log is None:
            # macOS answers "not permitted" for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, sig)

    def stop(self, timeout: float = 30, sig: int = SIGTERM) -> None:
        """Ask the main process to end, and kill whatever is left after `timeout` seconds."""
        try:
            self.signal(sig)
            self.signal(SIGCONT, group=True)  # A paused process would never see the request.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL the whole group, as if its machine had lost power."""
        if self._final_log is not None:
            return
        self.signal(SIGKILL, group=True)
        self._popen.wait()
        # A pool process has its worker's connections, on which Redis would hand it a message.
        wait_for(lambda: not _has_live_process(self._popen.pid), what=f"{self.name} to be gone")
        self._popen.stdin.close()
        self._final_log = self.log()
        self._output.close()
