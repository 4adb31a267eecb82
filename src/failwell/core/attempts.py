"""What the journal holds about one attempt at a step."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Concatenate, Literal, ParamSpec, TypedDict, TypeVar

from failwell.core.canvas import UNLOCK
from failwell.core.causes import Error

P = ParamSpec("P")
T = TypeVar("T")

dump = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode

AttemptState = Literal[
    "",
    # Under way
    "queued",
    "waiting",
    "running",
    # The step's own ending
    "succeeded",
    "failed",
    "lost",
    "stopped",
    "cancelled",
    "skipped",
    # Another attempt, or another step, goes on in its place
    "retried",
    "requeued",
    "replaced",
    "handed",
    "late",  # it had been given up
    "broken",  # a poll that found its chord failed; a resume polls again
]


class Loops(TypedDict):
    counts: dict[str, int]
    #: Each failed item's key, and the place of its error in ``errors``.
    failed: list[tuple[str, int]]
    errors: list[dict[str, str | None]]
    checkpoint: bool


@dataclass(frozen=True, kw_only=True)
class AttemptRecord:
    """An empty value means that a field is not set, and is not stored."""

    id: str = ""
    task: str = ""
    state: AttemptState = ""
    #: Not stored, since it is in the name that the record is stored under.
    step_key: str = ""
    attempt_number: int = 0

    # From its message
    #: The step key and attempt number of the attempt that sent it.
    sender: str = ""
    #: Its place among that sender's messages.
    position: int = 0
    #: The id of the header of the chord that waits for it; or else of its group.
    chord: str = ""
    group: str = ""
    #: For a chord's body or its publisher, a digest of its header's id.
    join: str = ""
    #: How many replacements led to it.
    depth: int = 0
    eta: str = ""
    expires: str = ""
    #: The queue that it was sent to, if that is known.
    destination: str = ""
    #: The ``allow_failure`` scope that its ticket says to skip.
    skip: str = ""
    #: Set if an exchange may have put the message on other queues too.
    queue: str = ""
    #: Short and redacted.
    arguments: str = ""
    stamps: str = ""
    acks_late: bool = False
    #: Its task allows it to run again after a death.
    repeatable: bool = False
    #: Its message was not saved: ``own`` if what follows it was, and otherwise ``all``.
    unsaved: Literal["", "own", "all"] = ""
    unreadable: bool = False
    #: Set if it is undoable: ``auto`` if its run rolls back by itself.
    undo: Literal["", "asked", "auto"] = ""
    # These four are flags of its ticket.
    linked: bool = False
    masked_repr: bool = False
    redo: bool = False
    ids_reused: bool = False

    # What happened
    worker: str = ""
    #: In Unix milliseconds, on the worker's clock.
    start: int = 0
    end: int = 0
    error: Error | None = None
    allowed: bool = False
    #: It succeeded, and cleared the rest of its chain.
    cut: bool = False
    crashed_out: bool = False
    #: It is undoable, and an earlier delivery of this attempt never ended.
    interrupted: bool = False
    loops: Loops | None = None
    #: The ``eta``, ``expires``, ``to`` and ``unsaved`` of its retry.
    retry_times: Mapping[str, str | None] | None = None
    notes: Sequence[str] = ()
    #: What the journal missed of it.
    gap: str = ""

    # How far the failing of a chord has come, in case that has to start over
    chord_failed: bool = False
    chord_ended: bool = False
    errbacks_called: Sequence[str] = ()

    # What an outage has left to do
    deferred: Literal["", "ending", "value", "retry", "call"] = ""
    deferred_since: int = 0
    #: The records of the steps that it had sent by then, by step key; and their ids.
    sent: tuple[dict[str, str], list[str]] | None = None
    #: The chords whose bodies it has yet to send; an empty name for its replacement or retry.
    unsent: Sequence[str] = ()
    #: The arguments of the close that waits for those.
    closing: tuple[AttemptState, str, bool] | None = None
    #: All that follows it has been sent, and only its result is left to store.
    dispatched: bool = False
    #: The ``allow_failure`` whose default it gives, unrun.
    skipped_by: str = ""

    # In place of a step
    is_publisher: bool = False
    is_resume: bool = False

    #: What a later failwell has stored.
    unknown: Mapping[str, object] | None = None

    if not TYPE_CHECKING:

        def __new__(cls, **given):
            """Holds only the fields that are set, since each step builds and stores several."""
            made = object.__new__(cls)
            vars(made).update(given)
            return made

    @property
    def sender_key(self) -> str:
        return self.sender.partition(":")[0]

    @property
    def was_killed(self) -> bool:
        """A cancel or a revoke ended it after it had begun, so it may have done its work."""
        return self.state == "cancelled" and bool(self.start)

    @property
    def is_machinery(self) -> bool:
        """It polls a chord, publishes or resumes, and so is none of the user's steps."""
        return self.task == UNLOCK or self.is_publisher or self.is_resume

    def dump(self) -> str:
        stored = {_STORED.get(name, name): value for name, value in vars(self).items() if value}
        stored.pop("step_key", None)
        if self.error:
            stored["error"] = vars(self.error)
        return dump(stored.pop("unknown") | stored if self.unknown else stored)

    @classmethod
    def load(cls, stored: Mapping[str, object], step_key: str = "") -> "tuple[AttemptRecord, bool]":
        """The record, and whether all of it could be read."""
        made, whole = cls(step_key=step_key), True
        for key, value in stored.items():
            if (name := _NAMES.get(key)) is None:
                vars(made).setdefault("unknown", {})[key] = value
            elif name == "error" and (error := Error.load(value)):
                vars(made)[name] = error
            elif name != "error" and isinstance(value, _TYPES[name]):
                vars(made)[name] = value
            else:
                whole = whole and value is None
        return made, whole


if not TYPE_CHECKING:
    del AttemptRecord.__init__

#: Where format 1 has another name for a field.
_STORED = {
    "attempt_number": "turn",
    "position": "n",
    "chord": "seat",
    "destination": "to",
    "arguments": "args",
    "stamps": "markings",  # It ends as "args" does, so a search on Redis finds both in one pass.
    "acks_late": "late",
    "unreadable": "blind",
    "masked_repr": "own_repr",
    "ids_reused": "reused",
    "retry_times": "next",
    "chord_failed": "broken",
    "errbacks_called": "told",
    "deferred": "unsettled",
    "deferred_since": "put_off",
    "sent": "children",
    "is_publisher": "publisher",
    "is_resume": "resumer",
}
_TYPES: dict[str, type] = {
    one.name: list if one.default == () else type(one.default) for one in fields(AttemptRecord)
} | {"loops": dict, "retry_times": dict, "sent": list, "closing": list}
_NAMES = {_STORED.get(name, name): name for name in _TYPES.keys() - {"step_key", "unknown"}}


def taking_fields_of(
    kind: Callable[P, object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[object, P], T]]:
    """Lets the type checker hold a function's keywords to a record's fields."""
    return lambda function: function


@taking_fields_of(AttemptRecord)
def changed(record: AttemptRecord, **changes: object) -> AttemptRecord:
    made = object.__new__(AttemptRecord)
    vars(made).update(vars(record), **changes)
    return made
