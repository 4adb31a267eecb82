"""The ways that a step can end badly. This is the table of endings, as code."""

from dataclasses import dataclass
from typing import Literal

from celery import states
from celery.exceptions import TaskRevokedError

from failwell.adapters.outages import is_outage as is_outage
from failwell.errors import Cancelled, Stopped


@dataclass
class Ending:
    step: Literal["failed", "lost", "stopped", "cancelled"]
    #: Celery's state for the step, and for every step that can no longer run.
    state: str
    #: What ``get()`` raises.
    error: BaseException
    traceback: str | None = None
    #: What the task's code raised, if that is not ``error``.
    raised: BaseException | None = None
    #: False if the step's own result must stay as the task left it.
    store_own: bool = True
    #: The broker may bring the message back, from a dead-letter queue for one.
    returnable: bool = False

    @property
    def calls_errbacks(self) -> bool:
        return self.step in ("failed", "lost")


def failed(error: BaseException, traceback: str | None = None) -> Ending:
    return Ending("failed", states.FAILURE, error, traceback)


def lost(error: BaseException, traceback: str | None = None) -> Ending:
    return Ending("lost", states.FAILURE, error, traceback)


def expired() -> Ending:
    return Ending("failed", states.REVOKED, TaskRevokedError("expired"))


def revoked(reason: str) -> Ending:
    return Ending("cancelled", states.REVOKED, TaskRevokedError(reason))


def cancelled() -> Ending:
    return Ending("cancelled", states.REVOKED, Cancelled("the run was cancelled"))


def stopped(reason: str, raised: BaseException | None = None) -> Ending:
    return Ending("stopped", states.REVOKED, Stopped(reason), raised=raised)
