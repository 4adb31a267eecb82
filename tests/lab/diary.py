"""What the tasks really did, written by the tasks themselves and never by failwell."""

import json
import os
import time
from pathlib import Path


class Diary:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.path = self.folder / "diary.jsonl"
        self._entries, self._offset = {}, 0

    def write(self, case, event, **fields):
        line = json.dumps({"case": case, "event": event, **fields}, default=repr) + "\n"
        # One write in append mode, so that processes never interleave.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, line.encode())
        os.close(descriptor)

    def read(self, case, event):
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(self._offset)
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole + newline)
            for entry in map(json.loads, whole.splitlines()):
                self._entries.setdefault((entry["case"], entry["event"]), []).append(entry)
        return list(self._entries.get((case, event), ()))

    def names(self, case, event):
        return sorted(entry["name"] for entry in self.read(case, event))

    def set(self, case, flag):
        (self.folder / f"{case}.{flag}").touch()

    def is_set(self, case, flag):
        return (self.folder / f"{case}.{flag}").exists()

    def wait_until_set(self, case, flag):
        while not self.is_set(case, flag):
            time.sleep(0.02)
