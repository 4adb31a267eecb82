"""Every way that an attempt can end. ``engine/step/conclusion.py`` has one exit for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from celery import states
from celery.exceptions import TaskRevokedError

from failwell.core.attempts import AttemptState
from failwell.core.causes import Error
from failwell.core.marks import Scope
from failwell.errors import Cancelled, Stopped


@dataclass(frozen=True)
class Succeeded:
    """What follows it has been sent, and its result is stored."""

    #: Or is yet to be: this closes the attempt and stores the result in one write, if it can.
    close_with_result: Callable[..., bool | None] | None = None


@dataclass(frozen=True)
class Ending:
    """It did not succeed, and all that waits for it must be told. See the functions below."""

    step_state: Literal["failed", "lost", "stopped", "cancelled"]
    #: Celery's state for the step, and for every step that can no longer run.
    celery_state: str
    #: What ``get()`` raises.
    error: BaseException
    traceback: str | None = None
    #: What the task's code raised, if that is not ``error``.
    raised: BaseException | None = None
    #: False if the step's own result must stay as the task left it.
    store_own: bool = True
    #: The broker may bring the message back, from a dead-letter queue for one.
    returnable: bool = False
    #: False where ``allow_failure`` does not cover it, since the body was not at fault.
    allowable: bool = True
    #: What the report says of it, where that is not made from ``error``.
    description: Error | None = None

    @property
    def calls_errbacks(self) -> bool:
        return self.step_state in ("failed", "lost")

    @property
    def may_be_allowed(self) -> bool:
        return self.allowable and self.step_state != "cancelled"


@dataclass(frozen=True)
class Undelivered:
    """The body has a value, but sending what follows it, or storing it, raised this ending."""

    ending: Ending


@dataclass(frozen=True)
class Retried:
    """It has asked for another attempt."""

    cause: Ending | None = None


@dataclass(frozen=True)
class HandedOn:
    """It has sent something that goes on with its workflow."""

    #: The last step of that takes its id.
    replaced: bool


@dataclass(frozen=True)
class Requeued:
    """The broker will deliver its message again."""

    crashed: bool = False


@dataclass(frozen=True)
class Skipped:
    """An allowed failure before it gives the default in its place."""

    scope: Scope


@dataclass(frozen=True)
class Excused:
    """It had passed on its ``allow_failure`` default when its process died."""

    state: AttemptState
    error: Error | None


@dataclass(frozen=True)
class Duplicate:
    """It must not run: it has run already, or its workflow has ended."""


@dataclass(frozen=True)
class Late:
    """It has run, but by now it is somebody else's, or has been given up."""


Outcome = (
    Succeeded
    | Ending
    | Undelivered
    | Retried
    | HandedOn
    | Requeued
    | Skipped
    | Excused
    | Duplicate
    | Late
)

# The endings


def failed(error: BaseException, traceback: str | None = None) -> Ending:
    return Ending("failed", states.FAILURE, error, traceback)


def lost(error: BaseException, traceback: str | None = None) -> Ending:
    return Ending("lost", states.FAILURE, error, traceback)


def expired() -> Ending:
    description = Error("TaskRevokedError", "expired before a worker could start it")
    return Ending("failed", states.REVOKED, TaskRevokedError("expired"), description=description)


def revoked(reason: str) -> Ending:
    """Celery revoked this one step. A chord takes that for a failure, as in plain Celery."""
    return Ending("cancelled", states.REVOKED, TaskRevokedError(reason))


def run_cancelled() -> Ending:
    """``failwell.cancel`` ended the whole run, so no chord of it calls an errback."""
    return Ending("cancelled", states.REVOKED, Cancelled("the run was cancelled"))


def stopped(reason: str, raised: BaseException | None = None) -> Ending:
    return Ending("stopped", states.REVOKED, Stopped(reason), raised=raised)
