"""Tells Sentry of the failures that never leave a task's body, which its Celery hooks miss."""

import sys
from typing import Any


def capture(error: BaseException | tuple[Any, ...]) -> None:
    """Only if the app uses Sentry. It drops a second report of the same exception, from a log."""
    if sentry := sys.modules.get("sentry_sdk"):
        sentry.capture_exception(error)
