"""Named moments that are too short to hit from outside, at which a test can inject a fault."""

from collections.abc import Callable
from typing import Literal, get_args

Point = Literal[
    "before claiming",  # a step is about to tell the journal that it starts
    "before ticketing",  # a message is about to get its ticket
    "after publishing",  # the broker has a message, and its sender has yet to note that
    "before failing a chord",  # nothing of the body's ending is stored yet
    "before closing",  # an attempt has passed its work on, and the journal has yet to hear
    "before hooks",  # a step has ended, and its on_failure and after_return come next
    "before finishing",  # a run's last step has closed
    "before alerting",  # a cause has opened, and its signal is still to be sent
    "before handlers",  # a run has ended, and its on_end handlers are still to be sent
    "after a handler",
    "before preparing",  # a resume is decided, and has changed nothing of Celery's
    "after resending",  # a resume has sent one of its messages
    "before undoing",  # a wave of undos is decided, and none of it is sent
    "after an undo",  # one of its messages is sent
    "after taking over",  # the journal has given a dead worker's step to this one
    "after halting",  # a cancel is decided, and has ended no step
    "after erasing",  # a run has left the journal, and its results are still there
    "before beating",
]

_armed: dict[Point, Callable[[], object]] = {}


def reach(point: Point) -> None:
    if point in _armed:
        _armed[point]()


def arm(point: Point, fault: Callable[[], object]) -> None:
    """From now on, this process and its forks call ``fault`` at that point."""
    if point not in get_args(Point):
        raise ValueError(f"{point!r} is not a point. Use one of: {', '.join(get_args(Point))}.")
    _armed[point] = fault


def disarm(point: Point) -> None:
    del _armed[point]
