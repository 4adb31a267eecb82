"""One file of JSON lines, to which the tasks and the harness write. failwell never does."""

import json
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path


class Diary:
    def __init__(self, folder, worker=None):
        self.path = Path(folder, "diary.jsonl")
        self._worker = worker
        self._file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._entries, self._offset, self._lock = [], 0, threading.Lock()

    def write(self, event, **fields):
        where = {"worker": self._worker, "pid": os.getpid()} if self._worker else {}
        entry = {"at": round(time.time(), 4), "event": event, **where, **fields}
        # One write in append mode: it cannot interleave, and it survives the writer's death.
        os.write(self._file, json.dumps(entry, default=repr).encode() + b"\n")

    def read(self):
        """Every entry so far. The same list each time, which only grows."""
        with self._lock, self.path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole + newline)
            self._entries.extend(map(json.loads, whole.splitlines()))
        return self._entries

    @contextmanager
    def fault(self, kind, **about):
        about |= {"kind": kind, "since": time.time()}
        yield about
        self.write("fault", until=time.time(), **about)

    def open(self, gate):
        """A gate is a file, so that passing it needs no server."""
        self.path.with_name(f"gate-{gate}").touch()

    def shut(self, gate):
        self.path.with_name(f"gate-{gate}").unlink(missing_ok=True)

    def is_open(self, gate):
        return self.path.with_name(f"gate-{gate}").exists()

    def wait_at(self, gate):
        while not self.is_open(gate):
            time.sleep(0.02)

    def mend(self):
        self.open("mended")

    @property
    def mended(self):
        return self.is_open("mended")
