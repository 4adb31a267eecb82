"""A throwaway server that can be paused, and whose clock can be stepped.

libfaketime shifts the time that the server's own processes see. The machine's clock never moves.
"""

import os
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

import psutil
import psycopg
import redis

from support import MissingServer, Postgres, Redis, wait_for


def find_libfaketime():
    for folder in ("/usr/lib", "/usr/lib64", "/usr/local/lib"):
        for pattern in ("faketime", "*/faketime"):
            if found := next(Path(folder).glob(f"{pattern}/libfaketimeMT.so.1"), None):
                return found
    raise MissingServer("libfaketime is not installed: sudo apt-get install libfaketime")


class Host(ExitStack):
    def __init__(self, kind):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="failwell-clock-")))
        folder.chmod(0o755)  # PostgreSQL runs as another user.
        self._clock, self._offset = folder / "offset", 0
        self._write_offset()
        self._env = {
            # With jemalloc's malloc, which Redis would use, libfaketime hangs as it starts.
            "LD_PRELOAD": f"{find_libfaketime()}:libc.so.6",
            "FAKETIME_TIMESTAMP_FILE": str(self._clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }
        with patch.dict(os.environ, self._env):
            self.server = kind()
        self.callback(self.server.close)

    def start(self):
        with patch.dict(os.environ, self._env):
            self.server.start()
        # Redis overwrites its environment, and RabbitMQ has a helper beside it.
        pids = {self.server.pid}
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.environ().get("FAKETIME_TIMESTAMP_FILE") == str(self._clock):
                    pids.add(child.pid)
        # libfaketime leaves these behind when its process is killed.
        for name, pid in product(("faketime_shm", "sem.faketime_sem"), pids):
            self.callback(Path(f"/dev/shm/{name}_{pid}").unlink, missing_ok=True)

    @contextmanager
    def paused(self):
        parent = psutil.Process(self.server.pid)
        parent.suspend()
        # PostgreSQL's backends leave its process group.
        children = parent.children() if isinstance(self.server, Postgres) else []
        try:
            _each(children, psutil.Process.suspend)
            yield
        finally:
            _each([*children, parent], psutil.Process.resume)

    def step_clock(self, seconds):
        """Returns once the server itself tells the new time."""
        self._offset += seconds
        self._write_offset()

        def stepped():
            return abs(self._now() - time.time() - self._offset) < abs(seconds) / 2

        wait_for(stepped, what=f"the clock of {type(self.server).__name__} to step")

    def snapshot(self):
        """What Redis comes back with after a crash. PostgreSQL comes back with everything."""
        if isinstance(self.server, Redis):
            with redis.Redis.from_url(self.server.url) as client:
                client.save()

    def _write_offset(self):
        draft = self._clock.with_name("draft")
        draft.write_text(f"{self._offset:+d}\n")
        draft.chmod(0o644)
        draft.replace(self._clock)

    def _now(self):
        if isinstance(self.server, Redis):
            with redis.Redis.from_url(self.server.url) as client:
                return client.time()[0]
        if isinstance(self.server, Postgres):
            with psycopg.connect(self.server.url.replace("+psycopg", "")) as connection:
                return connection.execute("SELECT clock_timestamp()").fetchone()[0].timestamp()
        return int(self.server.ctl("eval", "os:system_time(second)."))


def _each(processes, act):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)
