"""Waiting for an event instead of sleeping for a guessed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(
    predicate: Callable[[], T | None], timeout: float = 60, what: str = "the condition"
) -> T:
    """Return the first truthy value of `predicate`, or fail naming `what`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := predicate()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"Waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value
