"""Keeps one part of the work for a step from costing it the other parts."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate, TimeLimitExceeded

from failwell.actions.outages import is_outage
from failwell.actions.site import logger
from failwell.model.redact import one_line

#: How Celery steers or ends a task.
STEERING = (TaskPredicate, SoftTimeLimitExceeded, TimeLimitExceeded)


@contextmanager
def contained(
    what: str, task: object, step_id: object, but_outages: bool = False
) -> Iterator[None]:
    """Logs an exception and goes on. ``but_outages`` is for work that can be put off instead."""
    try:
        yield
    except STEERING:
        raise
    except Exception as error:
        if but_outages and is_outage(error):
            raise
        logger.warning(
            "Could not %s for %s[%s]", what, one_line(task), one_line(step_id), exc_info=True
        )
