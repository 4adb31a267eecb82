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
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from failwell.journal.store import Claim, Close, Write
from failwell.model.records import FORMAT
from failwell.model.ticket import digest, fresh

MAX_BYTES = 256 * 1024**2
#: What the smallest file takes on disk.
_BLOCK = 4096

_KINDS = {"Claim": Claim, "Close": Close}


class Spool:
    def __init__(self, *identity: str) -> None:
        self._identity = identity

    def _folder(self, create: bool = False) -> Path:
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        folder = Path(tempfile.gettempdir(), f"failwell-{digest(FORMAT, user, *self._identity)}")
        if create:
            with suppress(FileExistsError):
                folder.mkdir(mode=0o700)
        # It holds messages, and the temporary folder is shared with other users.
        found = folder.lstat()
        if hasattr(os, "getuid") and (
            found.st_uid != user or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode)
        ):
            raise PermissionError(f"{folder} is not a private folder of this user")
        return folder

    def put(self, writes: Sequence[Write]) -> None:
        """Keeps one attempt's writes, in place of its earlier claim. Raises ``OSError``."""
        entries = [
            [
                type(write).__name__,
                vars(write)
                | {"blobs": {k: base64.b64encode(v).decode() for k, v in write.blobs.items()}},
            ]
            for write in writes
        ]
        data, last = json.dumps(entries).encode(), writes[-1]
        name = digest(last.run, last.token, last.turn, last.holder)
        # A shutdown may release a step that has just closed, and must not erase that.
        status = last.status if isinstance(last, Close) else None
        for _ in range(5):
            # A replay may remove the empty folder just then.
            with suppress(FileNotFoundError):
                return self._write(name, data, status)
        return self._write(name, data, status)

    def _write(self, name: str, data: bytes, status: str | None) -> None:
        folder = self._folder(create=True)
        # Measured about 64 times as it fills, by lot, since no one process sees all the writes.
        if int(name, 16) % (MAX_BYTES // 64) < max(len(data), _BLOCK):
            if not (folder / "full").exists() and _size(folder) + len(data) > MAX_BYTES:
                (folder / "full").touch()
        if (folder / "full").exists():
            raise OSError(f"{folder} is full")
        draft = folder / f"{fresh()}.draft"
        try:
            draft.write_bytes(data)
            draft.replace(folder / (f"0-{name}-{status}.json" if status else f"1-{name}.json"))
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        if status:
            (folder / f"1-{name}.json").unlink(missing_ok=True)

    def drain(self) -> Iterator[list[Write]]:
        """Yields each attempt's writes, and forgets them when the next are asked for."""
        try:
            folder = self._folder()
        except OSError:
            return
        # Oldest first, and a close before any claim that it overtakes.
        files = sorted((path.name[0], found.st_mtime, path) for path, found in _files(folder))
        for _, written, path in files:
            if path.suffix == ".json":
                try:
                    writes = [_revive(*entry) for entry in json.loads(path.read_bytes())]
                except OSError:
                    continue
                except (AttributeError, KeyError, TypeError, ValueError):
                    writes = []
                yield writes
            # A recent draft is still being written.
            if path.suffix != ".draft" or time.time() - written > 600:
                path.unlink(missing_ok=True)
        if files:
            with suppress(OSError):
                folder.rmdir()


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Other processes add and remove files meanwhile."""
    with suppress(FileNotFoundError):
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                yield path, path.stat()


def _size(folder: Path) -> int:
    return sum(max(found.st_size, _BLOCK) for _, found in _files(folder))


def _revive(kind: str, values: dict[str, object]) -> Write:
    write: Write = _KINDS[kind](**values)
    write.blobs = {name: base64.b64decode(value) for name, value in write.blobs.items()}
    return write
