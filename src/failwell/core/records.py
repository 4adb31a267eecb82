"""What the journal holds about a run. docs/contributing/format.md has the whole of format 1."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from failwell.core import canvas
from failwell.core.attempts import AttemptRecord, Loops, changed
from failwell.core.attempts import dump as dump
from failwell.core.message import moment

FORMAT = 1
#: A step keeps this many attempts.
KEPT_ATTEMPTS = 20

# A step's status. A run ends when none of its steps is open.
QUEUED = "queued"
WAITING = "waiting"  # a worker holds the message until its ETA
HELD = "held"  # the step is running
ENDING = "ending"  # one process has won the right to end the step
CLOSED = "closed"
RETURNABLE = "returnable"  # closed, but the broker may bring the message back
OPEN = (QUEUED, WAITING, HELD, ENDING)
BUSY = (HELD, ENDING)

# Who finishes a run.
CLEAN = 0  # the store marks it as succeeded by itself
FINISH = 1  # the process that closed its last step finishes it
SWEEP = 2  # its open steps prove nothing, so a sweep finishes it by its plan

#: With a step key, it names the entry that holds that step's state.
STEP = "t:"

# Prefixes of a run's fields.
ATTEMPT = "a:"  # + step key:slot; one attempt
PLAN = "p:"  # + step key or chord; the steps that follow
FENCE = "x:"  # + step key:attempt; the owner that ended the attempt from outside
LATE = "late:"  # + step key:attempt; it finished all the same
OVERRUN = "over:"  # + step key:attempt; the deadline took it, and it may still be running
TRIPPED = "s:"  # + join:scope; an allowed failure in that chord's header
TELLER = "tells:"  # + join:last resume; the step that calls a failed chord's errbacks
ALLOWED = "d:"  # + step key:attempt; it failed, so its stored result is only its default
HANDLER = "h:"  # + id; an on_end handler
OUTBOX = "o:"  # + ending; on_end handlers are still to be sent
GUESSED = "g:"  # + step id digest; a step seen only in the result backend
PROGRESS = "so_far:"  # + step key; the counts of its loops while it runs
CARRIED = "carried:"  # + digest; an attempt that was no whole success, as its note tells it
HISTORY = "did:"  # + number:nonce; something that a person did to the run
# Whole names of fields.
RESUMED = "resumed"  # how often and when the run was resumed
ANNOUNCED = "announced"  # the last ending that its on_end handlers were due for
ERRBACKS_OWED = "halting"  # it was failed from outside, and its errbacks are still to be called
RESTORED = "restored"  # when a run that is no longer dismissed had ended
STALLED = "stalled"  # the steps that cannot advance, and since when others have waited
PARTLY_SENT = "broken"  # publishing its group or chord raised half-way
MEMBERS = "members"  # how many steps its publisher is to send, and to which queues
STARTED = "started"  # ``start`` wrote the run; its deadline, and the flags of its tickets
KEY = "key"  # the key that it was started with
HOLD = "hold"  # the memo by which it holds that key, as it was written
UNDO_PLAN = PLAN + "undo"  # a roll-back has begun; its undos, in waves
NOT_UNDONE = "not_undone"  # why it did not roll back by itself
TENANT = "tenant"  # the schema that its tasks ran in, and so may have stored their results in
#: The state of the stub that an erased run leaves, and its field for what is still to be erased.
ERASED = "erased"

# Prefixes of a run's blobs, which hold users' data and are never shown.
MESSAGE = "m:"  # + step key
VALUE = "v:"  # + step key; the result of a step whose workflow did not go on
DEFERRED = "e:"  # + step key; an ending or a retry that an outage kept from being passed on
UNSENT = "w:"  # + step key or chord digest; a call that waits for the broker
JOIN = "j:"  # + chord digest; what a failed chord's join had collected
RESULTS = "r:"  # final results that a resume may need after they have expired
HALT = "h:"  # the error that the run was failed with from outside
CHECKPOINT = "c:"  # + step digest:chunk
UNDOS = "u:"  # + step key; the signatures that undo it
UNDO_RESULT = "y:"  # + step key:attempt; what an undoable step's body returned
CUT_OFF = "i:"  # + step key; an undoable step was stopped half-way, to be delivered again
UNDO_CALL = "n:"  # + an undo's id; its signature and its argument


def attempt_field(step_key: str, attempt_number: int) -> str:
    return f"{ATTEMPT}{step_key}:{attempt_number % KEPT_ATTEMPTS}"


def loops_in(field: str) -> Loops:
    return cast(Loops, json.loads(field))


def worker_of(owner: str) -> str:
    """An owner is a worker's id and one of its deliveries."""
    return owner.partition(".")[0]


class StepState(NamedTuple):
    attempt_number: int = 0
    status: str = QUEUED
    owner: str = ""
    nonce: str = ""
    #: One entry for each delivery that never ended: "!" for a known crash, else the worker's id.
    deaths: str = ""

    @property
    def open(self) -> bool:
        return self.status in OPEN

    @property
    def busy(self) -> bool:
        return self.status in BUSY

    def pack(self) -> str:
        return "%d|%s|%s|%s|%s" % self  # noqa: UP031 (a third of the cost of a join)

    @classmethod
    def unpack(cls, text: str) -> "StepState":
        attempt_number, status, owner, nonce, deaths = text.split("|")
        return cls(int(attempt_number), status, owner, nonce, deaths)


@dataclass
class Head:
    """What a listing knows about a run. Times are Unix milliseconds on the store's clock."""

    id: str
    state: str
    created: int
    updated: int
    #: The first task that a worker saw.
    task: str
    #: JSON, written when the run ends badly.
    summary: str


@dataclass
class Record:
    head: Head
    version: int
    finish_by: int
    cancelled: bool
    step_states: dict[str, StepState]
    fields: dict[str, str]
    tags: list[str]
    #: The names of the run's blobs.
    blobs: set[str]
    now: int
    #: Set when a part could not be read.
    damaged: bool = False

    @property
    def open(self) -> bool:
        return any(step_state.open for step_state in self.step_states.values())

    @property
    def only_polls(self) -> bool:
        """No step is open but chords' polls."""
        return all(step.task == canvas.UNLOCK for _, step in self.open_attempts())

    @property
    def silent_publisher(self) -> AttemptRecord | None:
        """It has died or exited, and may not have sent all the members."""
        return next((one for one in self.attempts.values() if one.is_publisher and one.gap), None)

    @property
    def flags(self) -> str:
        """Those that ``start`` gave to all its tickets."""
        return str(self.get(STARTED).get("flags", "")) if STARTED in self.fields else ""

    @property
    def is_undoing(self) -> bool:
        """A roll-back has begun, so nothing runs forward again."""
        return UNDO_PLAN in self.fields

    def is_fenced(self, attempt_key: str) -> bool:
        """That attempt was ended from outside, so what it publishes is refused."""
        return FENCE + attempt_key in self.fields

    def finished_late(self, attempt: AttemptRecord) -> bool:
        """It was ended from outside, and has run to its own end all the same."""
        return f"{LATE}{attempt.step_key}:{attempt.attempt_number}" in self.fields

    def may_go_as(self, tag: str) -> bool:
        """An index may be behind: the run has been resumed, and perhaps has failed again."""
        return self.head.state != "running" and (tag != "dismissed" or tag in self.fields)

    def get(self, name: str) -> dict[str, Any]:
        """A field's JSON object; empty if it is missing or damaged."""
        try:
            value = json.loads(self.fields[name]) if name in self.fields else {}
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict):
            return value
        self.damaged = True
        return {}

    def each(self, prefix: str) -> dict[str, dict[str, Any]]:
        names = [name for name in self.fields if name.startswith(prefix)]
        return {name[len(prefix) :]: value for name in names if (value := self.get(name))}

    def each_name(self, prefix: str) -> set[str]:
        return {name[len(prefix) :] for name in self.fields if name.startswith(prefix)}

    def note_damage(self) -> None:
        self.damaged = True

    def _read_attempt(self, name: str) -> AttemptRecord:
        attempt, whole = AttemptRecord.load(self.get(name), name.split(":")[1])
        self.damaged = self.damaged or not whole
        if attempt.state == "succeeded" and not attempt.loops:
            # Whoever closed it for a dead process may not have seen its failed items.
            noted = f"{PROGRESS}{attempt.step_key}:{attempt.attempt_number}"
            if noted in self.fields:
                return changed(attempt, loops=cast(Loops, self.get(noted)))
            note = self.carried.get(attempt.id)
            if note and note.attempt_number >= attempt.attempt_number:
                attempt = changed(attempt, state=note.state, allowed=note.allowed, error=note.error)
                return changed(attempt, loops=note.loops, gap=note.gap or attempt.gap)
        return attempt

    @cached_property
    def carried(self) -> dict[str, AttemptRecord]:
        """By step id, the latest attempt that a note has come for."""
        notes = (AttemptRecord.load(note)[0] for note in self.each(CARRIED).values())
        return {one.id: one for one in sorted(notes, key=lambda one: one.attempt_number)}

    @cached_property
    def attempts(self) -> dict[str, AttemptRecord]:
        """By the names of their fields."""
        return {name: self._read_attempt(name) for name in self.fields if name.startswith(ATTEMPT)}

    def guesses(self) -> list[AttemptRecord]:
        return [self._read_attempt(name) for name in self.fields if name.startswith(GUESSED)]

    def attempt(self, step_key: str, attempt_number: int) -> AttemptRecord:
        """Empty if the journal has none. A step's oldest attempts give way to its latest."""
        return self._read_attempt(attempt_field(step_key, attempt_number))

    def latest(self, step_key: str) -> AttemptRecord:
        """A step's latest attempt; empty if the journal has none."""
        number = self.step_states.get(step_key, StepState()).attempt_number
        attempt = self.attempt(step_key, number)
        if attempt.attempt_number == number or not number:
            return attempt
        # No worker has seen the new attempt's message yet.
        before = self.attempt(step_key, number - 1)
        times = before.retry_times or {}
        unsaved = times.get("unsaved", before.unsaved)
        # Only its failed items bring back a step that has passed its value on.
        passed_on = before.state in ("succeeded", "handed") and not (before.cut or times)
        return AttemptRecord(
            id=before.id,
            task=before.task,
            state="queued",
            step_key=step_key,
            attempt_number=number,
            group=before.group,
            redo=before.redo or bool(passed_on and before.loops),
            eta=times.get("eta") or "",
            expires=times.get("expires") or "",
            destination=times.get("to", before.destination) or "",
            unsaved="all" if unsaved == "all" else "own" if unsaved else "",
        )

    def silence(self) -> int:
        """Milliseconds in which no step has run or been due to. A chord's poll does not count."""
        steps = [(state, one) for state, one in self.open_attempts() if one.task != canvas.UNLOCK]
        if any(state.busy for state, _ in steps):
            return 0
        times = [int(1000 * (moment(one.eta) or 0)) for _, one in steps]
        if len(steps) == sum(state.open for state in self.step_states.values()):
            times.append(self.head.updated)
        else:
            times += [one.end for one in self.attempts.values() if one.task != canvas.UNLOCK]
        return self.now - max(self.head.created, int(self.get(RESUMED).get("at", 0)), *times)

    def open_attempts(self) -> list[tuple[StepState, AttemptRecord]]:
        states = self.step_states.items()
        return [(state, self.latest(step_key)) for step_key, state in states if state.open]
