"""Keeps an error in failwell's own bookkeeping from a task, a publish or a worker."""

import logging
from types import TracebackType

from failwell.adapters.compat import STEERING
from failwell.adapters.outages import is_outage
from failwell.core.redaction.redact import one_line

logger = logging.getLogger("failwell")


class Contained:
    """Logs what its block raises, and goes on after it.

    ``but_outages`` lets an outage through, for work that can be deferred instead.
    """

    __slots__ = ("_but_outages", "_step_id", "_task", "_what")

    def __init__(self, what: str, task: object, step_id: object, but_outages: bool = False) -> None:
        self._what, self._task, self._step_id = what, task, step_id
        self._but_outages = but_outages

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or isinstance(error, STEERING):
            return False
        if self._but_outages and is_outage(error):
            return False
        names = (self._what, one_line(self._task), one_line(self._step_id))
        logger.warning("Could not %s %s[%s]. Celery goes on without that.", *names, exc_info=error)
        return True
