"""One bad record must not stop the upkeep of the others, nor fill the log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from failwell.adapters.outages import is_outage
from failwell.context import logger
from failwell.errors import JournalUnavailable

#: In seconds.
EVERY = 3600


class Complaints:
    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    @contextmanager
    def about(self, what: str) -> Iterator[None]:
        try:
            yield
        except JournalUnavailable:
            raise
        except Exception as error:
            if not is_outage(error) and time.monotonic() - self._last.get(what, -EVERY) >= EVERY:
                self._last[what] = time.monotonic()
                logger.exception("Could not look after %s in the journal", what)
