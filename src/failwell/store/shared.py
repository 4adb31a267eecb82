"""What processes have in common: memory that a pool inherits, and folders on their host."""

import getpass
import logging
import mmap
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from failwell.core.redaction.redact import one_line

logger = logging.getLogger("failwell")

#: In seconds.
WARN_EVERY = 60


class SharedNumber:
    def __init__(self) -> None:
        self._cell = memoryview(mmap.mmap(-1, 8)).cast("d")

    @property
    def value(self) -> float:
        return self._cell[0]

    def set(self, value: float) -> None:
        self._cell[0] = value


class RareWarning:
    """For a fault that may strike every task."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._quiet_until, self._unsaid = SharedNumber(), SharedNumber()

    def give(self, error: Exception) -> None:
        if time.monotonic() < self._quiet_until.value:
            self._unsaid.set(self._unsaid.value + 1)
            return
        self._quiet_until.set(time.monotonic() + WARN_EVERY)
        unsaid = self._unsaid.value
        self._unsaid.set(0)
        more = f" ({unsaid:.0f} more since the last warning)" if unsaid else ""
        logger.warning("%s: %s: %s%s", self._text, type(error).__name__, one_line(error), more)


def user() -> int | str:
    return os.getuid() if hasattr(os, "getuid") else getpass.getuser()


def temporary_folder() -> Path:
    return Path(tempfile.gettempdir())


def private_folder(name: str, create: bool = False) -> Path:
    """In the temporary folder, which is shared with other users. Raises ``OSError``."""
    folder = temporary_folder() / name
    if create:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
    found = folder.lstat()
    if hasattr(os, "getuid") and (
        found.st_uid != user() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode)
    ):
        raise PermissionError(f"{folder} is not a private folder of this user")
    return folder
