"""State that a worker's processes have in common, since those of its pool inherit the memory."""

import logging
import mmap
import time

from failwell.model.redact import one_line

logger = logging.getLogger("failwell")

#: In seconds.
WARN_EVERY = 60


class SharedNumber:
    def __init__(self) -> None:
        self._cell = memoryview(mmap.mmap(-1, 8)).cast("d")

    @property
    def value(self) -> float:
        return self._cell[0]

    @value.setter
    def value(self, value: float) -> None:
        self._cell[0] = value


class RareWarning:
    """For a fault that may strike every task."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._quiet_until, self._unsaid = SharedNumber(), SharedNumber()

    def give(self, error: Exception) -> None:
        if time.monotonic() < self._quiet_until.value:
            self._unsaid.value += 1
            return
        self._quiet_until.value = time.monotonic() + WARN_EVERY
        unsaid, self._unsaid.value = self._unsaid.value, 0
        more = f" ({unsaid:.0f} more since the last warning)" if unsaid else ""
        logger.warning("%s: %s: %s%s", self._text, type(error).__name__, one_line(error), more)
