"""Writes that wait on local disk while the journal is down.

It is a buffer, not a journal: nothing reads it but the replay. It is on disk because pool
processes come and go during an outage, and any worker on the host can replay it.
"""

import base64
import getpass
import json
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from failwell.journal.store import Claim, Close, Write
from failwell.model.records import FORMAT
from failwell.model.ticket import digest, fresh

MAX_BYTES = 256 * 1024**2

_KINDS = {"Claim": Claim, "Close": Close}


class Spool:
    def __init__(self, *identity: str) -> None:
        self._identity = identity
        self._written = 0

    def _folder(self, create: bool = False) -> Path:
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        folder = Path(tempfile.gettempdir(), f"failwell-{digest(FORMAT, user, *self._identity)}")
        if create:
            folder.mkdir(mode=0o700, exist_ok=True)
        # It holds messages, and the temporary folder is shared with other users.
        found = folder.lstat()
        if hasattr(os, "getuid") and (
            found.st_uid != user or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode)
        ):
            raise PermissionError(f"{folder} is not a private folder of this user")
        return folder

    def put(self, writes: Sequence[Write]) -> None:
        """Keeps one attempt's writes, in place of its earlier ones. Raises ``OSError``."""
        entries = [
            [
                type(write).__name__,
                vars(write)
                | {"blobs": {k: base64.b64encode(v).decode() for k, v in write.blobs.items()}},
            ]
            for write in writes
        ]
        data, last = json.dumps(entries).encode(), writes[-1]
        folder = self._folder(create=True)
        self._written += max(len(data), 4096)
        if self._written > MAX_BYTES // 64:
            if sum(max(entry.stat().st_size, 4096) for entry in os.scandir(folder)) > MAX_BYTES:
                raise OSError(f"{folder} is full")
            self._written = 0
        name = digest(last.run, last.token, last.turn, last.holder)
        draft = folder / f"{fresh()}.draft"
        draft.write_bytes(data)
        # A close sorts before the claim that it overtakes.
        draft.replace(folder / f"{int(isinstance(last, Claim))}-{name}.json")
        if not isinstance(last, Claim):
            (folder / f"1-{name}.json").unlink(missing_ok=True)

    def drain(self) -> Iterator[list[Write]]:
        """Yields each attempt's writes, and forgets them when the next are asked for."""
        try:
            folder = self._folder()
        except OSError:
            return
        for path in sorted(folder.glob("*.json")):
            try:
                writes = [_revive(*entry) for entry in json.loads(path.read_bytes())]
            except (OSError, ValueError, TypeError, KeyError):
                writes = []
            yield writes
            path.unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def _revive(kind: str, values: dict[str, object]) -> Write:
    write: Write = _KINDS[kind](**values)
    write.blobs = {name: base64.b64decode(value) for name, value in write.blobs.items()}
    return write
