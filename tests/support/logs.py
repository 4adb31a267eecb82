"""Hears failwell's warnings and errors, in this process and all that it starts."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from support.startup import log_tap

_STARTUP = str(Path(log_tap.__file__).parent)

#: A busy machine can keep any journal from answering in time. A refused or broken connection is
#: not among these.
_SLOW_JOURNAL = re.compile(
    r"^The journal at \S+ is (slow|unreachable \(.*(timeout|timed out|no answer in|is locked))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Line:
    text: str
    level: str
    place: str
    worker: str | None
    pid: int
    #: The number of the test during which its process, or that one's worker, was started.
    since: int

    @property
    def from_load(self) -> bool:
        return bool(_SLOW_JOURNAL.search(self.text))

    def __str__(self) -> str:
        who = f"{self.worker or 'no worker'}, pid {self.pid}"
        return f"{self.level} {self.text} ({self.place}, {who})"


def tapped(env: Mapping[str, str], worker: str) -> dict[str, str]:
    """A worker's environment, with what it needs to be heard by a `LogWatch`, if there is one."""
    if log_tap.FILE not in env:
        return dict(env)
    return {**env, "PYTHONPATH": _with_startup(env), log_tap.WORKER: worker}


def _with_startup(env: Mapping[str, str]) -> str:
    return os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _STARTUP]))


class LogWatch:
    """One for a process, for as long as that lives.

    A shared worker may log a test's line after the test has ended, and no wait is sure to be long
    enough. So what a test expects holds for the rest of the life of each process that it met.
    """

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="log-tap-")  # noqa: SIM115 - see close()
        self._unread = b""
        self._expected: list[list[re.Pattern[str]]] = []
        self.begin_test(())
        os.environ.update({log_tap.FILE: self._file.name, "PYTHONPATH": _with_startup(os.environ)})
        log_tap.install()

    def begin_test(self, patterns: Iterable[str]) -> None:
        self._expected.append([re.compile(pattern) for pattern in patterns])
        os.environ[log_tap.SINCE] = str(len(self._expected) - 1)

    def unexpected(self) -> list[Line]:
        """Of the lines since the last call."""
        *whole, self._unread = (self._unread + self._file.read()).split(b"\n")
        lines = (Line(**json.loads(line)) for line in whole)
        return [line for line in lines if not self._expects(line)]

    def _expects(self, line: Line) -> bool:
        return any(one.search(line.text) for test in self._expected[line.since :] for one in test)

    def close(self) -> None:
        del os.environ[log_tap.FILE]
        self._file.close()
