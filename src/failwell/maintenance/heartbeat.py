"""A worker's heartbeat. It can also beat from a helper process.

On the solo, threads and gevent pools, tasks run in the worker's own process, and one that keeps
the GIL or the hub would stall a heartbeat thread.
"""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from failwell.errors import JournalUnavailable
from failwell.settings import BEATS_PER_LEASE
from failwell.store.interface import Store
from failwell.store.locate import Location
from failwell.store.login import Login, Way


@dataclass
class Heartbeat:
    location: Location
    namespace: str
    worker_id: str
    about: dict[str, object]
    #: In seconds.
    lease: float
    #: How the helper was last told to connect.
    _told: Way | None = None

    @property
    def _login(self) -> Login:
        return getattr(self.location, "login", None) or Login()

    @property
    def interval(self) -> float:
        return self.lease / BEATS_PER_LEASE

    def beat(self, store: Store, last: bool = False) -> bool:
        # By the clock, since the helper goes on while the worker cannot tell it anything.
        about = dict(self.about)
        due = about.pop("behind_at", None)
        behind = isinstance(due, float) and time.monotonic() > due
        info = json.dumps(about | {"behind": behind, "beat": time.time()})
        store.beat(self.worker_id, info, 0 if last else int(self.lease * 1000))
        return True

    def note(self, news: dict[str, object], helper: "subprocess.Popen[bytes] | None") -> None:
        if any(self.about.get(name) != value for name, value in news.items()):
            self.about.update(news)
            _tell(helper, news)
        # The helper cannot ask the app for a new password.
        if helper and not self._login.doubt and self._login.way != self._told:
            self._told = self._login.way
            _tell(helper, self._told)

    def hear(self, news: dict[str, object] | Way) -> None:
        if isinstance(news, Way):
            self._login.adopt(news)
        else:
            self.about.update(news)

    def spawn_helper(self) -> "subprocess.Popen[bytes]":
        """It ends when its standard input closes, as it does however the worker dies."""
        start = "from failwell.maintenance.heartbeat import serve; serve()"
        path = os.pathsep.join(filter(None, [*sys.path, str(Path.cwd())]))
        data = pickle.dumps(self)
        helper = subprocess.Popen(
            [sys.executable, "-c", start],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": path},
        )
        assert helper.stdin is not None
        helper.stdin.write(data)
        helper.stdin.flush()
        return helper


def _tell(helper: "subprocess.Popen[bytes] | None", news: object) -> None:
    if helper and helper.stdin:
        # It has died or is being stopped, or the app connects with what cannot be pickled.
        with suppress(OSError, ValueError, TypeError, AttributeError, pickle.PicklingError):
            helper.stdin.write(pickle.dumps(news))
            helper.stdin.flush()


def _is_paused(pid: int) -> bool:
    """A worker that is stopped runs nothing, so it must not seem alive."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] == "T"
    return False


def serve() -> None:
    # A signal to the whole group starts the worker's warm shutdown, which the beat must outlast.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    worker = os.getppid()
    # Unbuffered, or ``select`` would miss what has been read ahead.
    news = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    heartbeat: Heartbeat = pickle.load(news)
    store = heartbeat.location.open(heartbeat.namespace, heartbeat.interval)
    while os.getppid() == worker:
        if not _is_paused(worker):
            with suppress(JournalUnavailable):
                heartbeat.beat(store)
        due = time.monotonic() + heartbeat.interval
        while select.select([news], [], [], max(0, due - time.monotonic()))[0]:
            try:
                heartbeat.hear(pickle.load(news))
            except (EOFError, pickle.UnpicklingError):
                return
