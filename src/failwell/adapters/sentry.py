"""What Sentry's Celery hooks miss. Only if the app uses Sentry."""

import sys
from typing import Any

from celery import Task


def capture(error: BaseException | tuple[Any, ...]) -> None:
    """For a failure that never leaves a task's body.

    Call it straight after logging the error: Sentry drops a repeat only of its last exception.
    """
    if sentry := sys.modules.get("sentry_sdk"):
        sentry.capture_exception(error)


def note_stop(task: Task) -> None:
    """A monitor of a periodic task waits for a success or a failure, and alerts without one."""
    if crons := sys.modules.get("sentry_sdk.integrations.celery.beat"):
        crons.crons_task_success(task)
