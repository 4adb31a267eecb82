"""Why a running run cannot advance."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal, get_args

from failwell.core import records
from failwell.core.causes import Error, cause_id
from failwell.core.records import Record

Reason = Literal["no_consumer", "message_gone", "unrecorded"]
KIND = "stalled"

_WORDS: dict[Reason, tuple[str, str]] = {
    "no_consumer": ("NoConsumer", "nothing consumes the queue {!r}"),
    "message_gone": ("MessageGone", "its message is gone from the queue {!r}"),
    "unrecorded": ("Unrecorded", "the journal missed its sending, and no worker has met it"),
}


@dataclass(frozen=True)
class Stall:
    #: The step's id.
    step: str
    task: str
    #: Empty if the journal missed it.
    queue: str
    reason: Reason
    #: When the run was found to be stalled.
    since: datetime

    @property
    def error(self) -> Error:
        name, words = _WORDS[self.reason]
        return Error(name, words.format(self.queue), place=self.queue)

    @property
    def cause(self) -> dict[str, str]:
        error = self.error
        about = {"kind": KIND, "task": self.task, "type": error.type, "place": error.place}
        return {"id": cause_id(KIND, self.task, error), **about, "message": error.message}

    def __str__(self) -> str:
        return f"Stalled at {self.task}[{self.step}]: {self.error.message}."


def is_stall_cause(info: str) -> bool:
    """Of a cause's stored description, in which no other text could spell this unescaped."""
    return f'"kind":"{KIND}"' in info


def stalls_in(run: Record) -> dict[str, Stall]:
    """By step key, those that were noted and whose steps have not moved since."""
    noted, found = run.get(records.STALLED), {}
    if run.head.state != "running" or run.cancelled:
        return {}
    try:
        for step_key, (seen, reason, *unseen) in noted.get("steps", {}).items():
            state, step = run.step_states.get(step_key), run.latest(step_key)
            if reason in get_args(Reason) and ((state and state.pack() == seen) or unseen):
                step_id, task = unseen or (step.id, step.task)
                since = datetime.fromtimestamp(noted["at"] / 1000, timezone.utc)
                if not unseen or run.only_polls:
                    found[step_key] = Stall(step_id, task, step.destination, reason, since)
    except (AttributeError, KeyError, OSError, OverflowError, TypeError, ValueError):
        run.note_damage()
    return found
