"""What went wrong in a step, and which failures count as the same."""

import linecache
import sysconfig
import traceback
from dataclasses import dataclass
from types import FrameType

from failwell.core.exceptions import message_of
from failwell.core.redaction.redact import Redactor, shorten
from failwell.core.ticket import digest

MESSAGE_LENGTH = 1000
TRACEBACK_LENGTH = 16_000

_PLUMBING = ("celery", "kombu", "billiard", "failwell")
_LIBRARIES = (sysconfig.get_path("stdlib"), "<")


@dataclass(frozen=True)
class Error:
    """Why a step or loop item did not succeed. Its texts are redacted."""

    type: str
    message: str
    traceback: str | None = None
    #: Where the user's code raised it, as ``module.function``.
    place: str = ""
    #: The same as ``file:line``.
    line: str = ""
    #: Tells the place from others in its function, and survives a deploy that moves it.
    spot: str = ""

    @classmethod
    def load(cls, stored: object) -> "Error | None":
        """``None`` for a damaged one."""
        if not (isinstance(stored, dict) and {"type", "message"} <= stored.keys()):
            return None
        known = stored.keys() & cls.__dataclass_fields__.keys()
        return cls(**{name: stored[name] and str(stored[name]) for name in known})

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def cause_id(kind: str, task: str, error: Error) -> str:
    """Never depends on the message, which is where the ids and numbers are."""
    return digest(kind, task, error.type, error.place, error.spot, size=6)


def raised_at(error: BaseException, home: str) -> tuple[FrameType, int] | None:
    """The deepest frame of the user's own code. ``home`` is the module of the task."""
    package = home.partition(".")[0]
    own = other = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        module, path = frame.f_globals.get("__name__") or "", frame.f_code.co_filename
        top = module.partition(".")[0]
        if module == home or (top == package and top not in _PLUMBING):
            own = frame, number
        elif top not in _PLUMBING:
            other = frame, number
            if "-packages" not in path and not path.startswith(_LIBRARIES):
                own = other
    if not (own or other) and error.__cause__ is not None and error.__cause__ is not error:
        return raised_at(error.__cause__, home)
    return own or other


def describe(
    error: BaseException,
    home: str,
    redactor: Redactor,
    trace: str | None = None,
    message: str | None = None,
) -> Error:
    text = shorten(
        redactor.scrub(message_of(error) if message is None else message), MESSAGE_LENGTH
    )
    trace = trace and _keep_ends(redactor.scrub(_keep_ends(trace, 10 * TRACEBACK_LENGTH)))
    if not (where := raised_at(error, home)):
        return Error(type(error).__name__, text, trace)
    frame, number = where
    code = frame.f_code
    place = f"{frame.f_globals.get('__name__')}.{code.co_name}"
    spot = digest("".join(linecache.getline(code.co_filename, number).split()), size=4)
    return Error(type(error).__name__, text, trace, place, f"{code.co_filename}:{number}", spot)


def format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _keep_ends(text: str, limit: int = TRACEBACK_LENGTH) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
