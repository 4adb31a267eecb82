"""What a run is started on: its key, its deadline, and whether its arguments may be saved."""

from dataclasses import dataclass, replace
from typing import NamedTuple
from uuid import UUID

from failwell.context import AppContext
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.records import Record, dump
from failwell.core.redaction.redact import one_line, shorten
from failwell.engine import jobs
from failwell.engine.jobs import Job
from failwell.errors import CannotResume
from failwell.retention import keys
from failwell.settings import DAY, duration
from failwell.store.interface import Swap

#: In characters.
LONGEST_KEY = 200
_LONGEST_TIME = 3650 * DAY
#: By the state of a later run that holds the key of one that is to be resumed.
_HOLDERS = {
    "running": "is running. Wait for that one to end, or cancel it",
    "succeeded": "has succeeded, so the work is done. Dismiss this one",
    "": "is no longer in the journal. It may have done the work",
}


@dataclass(frozen=True)
class Terms:
    key: str = ""
    #: These two are in milliseconds. With 0 there is no deadline.
    unique_for: int = 0
    deadline: int = 0
    resumable: bool = True
    roll_back: bool = False

    @classmethod
    def of(
        cls, key: object, unique_for: object, deadline: object, resumable: object, roll_back: object
    ) -> "Terms":
        for name, given in (("resumable", resumable), ("roll_back", roll_back)):
            if not isinstance(given, bool):
                raise TypeError(f"{name} is {_shown(given)}. Pass True or False.")
        if roll_back and not resumable:
            raise ValueError(
                "roll_back=True needs the steps' results, and with resumable=False the journal "
                "holds none. Leave out one of them."
            )
        within = 0 if deadline is None else _milliseconds("deadline", deadline)
        if deadline is not None and not within:
            raise ValueError("deadline is 0, so no step could start. Pass more, or None for none.")
        held = _milliseconds("unique_for", unique_for)
        return cls("" if key is None else _key(key), held, within, bool(resumable), bool(roll_back))

    def flags(self, context: AppContext) -> str:
        """For every ticket of a run that starts, or is resumed, just now."""
        flags = "" if self.resumable else tickets.UNSAVED
        flags += tickets.ROLL_BACK * self.roll_back
        if self.deadline:
            at = int(context.app.now().timestamp() * 1000) + self.deadline
            flags += f"{tickets.DEADLINE}{at}"
        return flags

    def written(self, run: str, flags: str, since: int = 0) -> "Written":
        """Without ``since``, the deadline counts from the run's first write."""
        fields = {records.STARTED: dump({"flags": flags, "within": self.deadline, "since": since})}
        job = Job(run, "deadline", tickets.fresh(4))
        return Written(fields, [jobs.timed(job, self.deadline)] if self.deadline else [])


class Written(NamedTuple):
    fields: dict[str, str]
    memos: list[Swap]

    def holding(self, key: str, old: str, hold: keys.Hold) -> "Written":
        fields = self.fields | {records.KEY: key, records.HOLD: hold.dump()}
        return Written(fields, [*self.memos, keys.taking(key, old, hold.dump())])


def _shown(value: object) -> str:
    return shorten(one_line(repr(value)), 60)


def _key(given: object) -> str:
    if isinstance(given, bool) or not isinstance(given, str | int | UUID):
        raise TypeError(
            f"key is of the type {type(given).__name__}. Pass text such as 'order-1234', a whole "
            "number or a UUID."
        )
    # Not ``str``, which gives the name of an enum's member.
    key = given.strip() if isinstance(given, str) else str(given)
    if not key:
        raise ValueError("key is empty. Pass text such as 'order-1234', or None for no key.")
    if len(key) > LONGEST_KEY:
        raise ValueError(
            f"key has {len(key):,} characters, and may have {LONGEST_KEY}. Pass a digest of it."
        )
    if not key.isprintable():
        raise ValueError(f"key is {_shown(key)}. Leave out the characters that cannot be printed.")
    return key


def _milliseconds(name: str, given: object) -> int:
    try:
        if isinstance(given, str) and len(given) > 100:
            raise ValueError("a duration such as '12h' or '7d'")
        if (seconds := duration(given)) > _LONGEST_TIME:
            raise ValueError("a length of time of at most 10 years, and not a moment")
    except ValueError as expected:
        raise ValueError(f"{name} is {_shown(given)}. Pass {expected}.") from None
    return max(round(seconds * 1000), seconds > 0)


def renewed(context: AppContext, record: Record) -> Written:
    """What the resume of an ended run writes: it takes its key again, and its deadline is new."""
    run, written = record.head.id, Written({}, [])
    if record.is_undoing:
        return written  # Another run may have its key by now.
    if within := record.get(records.STARTED).get("within"):
        terms = Terms(
            deadline=within,
            resumable=tickets.UNSAVED not in record.flags,
            roll_back=tickets.ROLL_BACK in record.flags,
        )
        written = terms.written(run, terms.flags(context), record.now)
    if (hold := keys.Hold.load(record.fields.get(records.HOLD, ""))) is None:
        return written
    key = record.fields.get(records.KEY, "")
    stored, last, other, left = keys.holder(context.store, keys.name_of(key))
    if last and last.run != run and left > 0:
        state = other.head.state if other else ""
        how = _HOLDERS.get(state, f"has ended as {state}. Go on from that one")
        raise CannotResume(
            f"Run {run} cannot be resumed: run {last.run} has its key, {key}, and {how}."
        )
    return written.holding(key, stored, replace(hold, nonce=tickets.fresh(4)))
