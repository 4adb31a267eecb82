"""One file of JSON lines, to which the tasks and the harness write. failwell never does."""

import json
import os
import threading
import time
from pathlib import Path


class Diary:
    def __init__(self, folder, worker=None):
        self.path = Path(folder, "diary.jsonl")
        self._mended = Path(folder, "mended")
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

    def mend(self):
        self._mended.touch()

    @property
    def mended(self):
        return self._mended.exists()
