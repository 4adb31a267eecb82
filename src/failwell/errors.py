"""The exceptions that users raise and catch."""

import logging

from celery.exceptions import TaskRevokedError


def _level(level: int | str) -> int:
    if isinstance(level, int):
        return level
    text = str(level).strip().upper()
    number = int(text) if text.isdigit() else logging.getLevelName(text)
    if not isinstance(number, int):
        raise ValueError(f"Stop got level={level!r}. Use logging.INFO, or a name such as 'info'.")
    return number


class Stop(BaseException):
    """Ends the task cleanly from any depth: one log line, no errback, no later step.

    It is not an ``Exception``, so ``except Exception`` and ``autoretry_for`` let it by.
    """

    def __init__(self, reason: object = "stopped", level: int | str = logging.WARNING) -> None:
        self.reason = str(reason)
        self.level = _level(level)
        super().__init__(self.reason)


class Stopped(TaskRevokedError):
    """What ``get()`` raises after a stop."""

    def __init__(self, reason: str = "stopped") -> None:
        super().__init__(reason)

    @property
    def reason(self) -> str:
        return str(self.args[0])


class Cancelled(TaskRevokedError):
    """What ``get()`` raises after ``failwell.cancel``."""


#: What ``get()`` raises for an ending that is no fault. A chord, the log and eager mode go by this.
QUIET = (Stopped, Cancelled)


class TaskExited(Exception):
    """The failure of a task that raised ``SystemExit``, or anything else but an ``Exception``."""

    @property
    def code(self) -> object:
        """The exit code or message."""
        return self.args[0] if self.args else None


class TaskFailed(Exception):
    """The failure of a task that stored FAILURE itself, with data in place of an exception."""

    @property
    def meta(self) -> object:
        """What the task passed to ``update_state``."""
        return self.args[0] if self.args else None


class TooManyFailures(Exception):
    """So many items of an ``each`` loop failed that the task fails. The last error is its cause."""


class DeadlineExceeded(Exception):
    """The failure of a run that has passed the deadline which ``start`` gave it."""


class FailwellError(Exception):
    """A request that failwell refuses. The message names the cause and the way out."""


class UnknownRun(FailwellError, LookupError):
    """The journal has no run with this id."""


class CannotResume(FailwellError):
    """The run cannot be resumed as it stands. Nothing was changed."""


class JournalUnavailable(FailwellError):
    """There is no journal, or it does not answer."""


class JournalTooNew(JournalUnavailable):
    """A newer failwell wrote the journal, so this one leaves it alone."""

    @classmethod
    def of(cls, found: object, known: int) -> "JournalTooNew":
        return cls(
            f"The journal has format {found}, and this failwell knows only format {known}, so it "
            "leaves the journal untouched. Upgrade failwell here."
        )


# Stored results name an exception by its module, so these keep the public one.
for _public in (Stopped, Cancelled, TaskExited, TaskFailed, TooManyFailures, DeadlineExceeded):
    _public.__module__ = "failwell"
