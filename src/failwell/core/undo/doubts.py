"""What the journal can prove of the work that a run's steps have done. A gap proves nothing."""

from collections import defaultdict

from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.records import Record
from failwell.core.report.assemble import Assembly
from failwell.core.report.run import Step

_ELSEWHERE = "on a worker without failwell or with an older one, or while the journal was away"


def is_automatic(record: Record) -> bool:
    """A run that started while the journal was away has only its steps' word for it."""
    told = (one.undo == "auto" for one in record.attempts.values())
    return tickets.ROLL_BACK in record.flags or any(told)


class Evidence:
    def __init__(self, record: Record, assembly: Assembly) -> None:
        self._record, self._assembly = record, assembly
        self._attempts: dict[str, list[AttemptRecord]] = defaultdict(list)
        for attempt in (*record.attempts.values(), *record.guesses()):
            if not attempt.is_machinery:
                self._attempts[attempt.id].append(attempt)
        for step_id, note in record.carried.items():
            if step_id not in self._attempts:
                self._attempts[step_id].append(changed(note, gap=_ELSEWHERE))
        #: The ids of the steps that were marked. The plan knows of a mark that was lost on the way.
        self.undoable = {one.id for one in record.attempts.values() if one.undo}
        for plan in record.each(records.PLAN).values():
            self.undoable.update(plan.get("undoable", ()))

    def blindness(self) -> str | None:
        """Why the journal may not even know which steps there are to undo."""
        record, run = self._record, self._assembly.run
        if tickets.UNSAVED in record.flags:
            names = [name_of(step) for step in run.steps if step.id in self.undoable]
            return f"it has resumable=False, so nothing was saved of {''.join(names[:1]) or 'it'}"
        if record.damaged:
            return "part of its record is damaged"
        for step in run.steps:
            for one in self._attempts[step.id]:
                if one.step_key not in record.step_states and one.gap:
                    return f"its step {name_of(step)} ran {_ELSEWHERE}, and was not saved"
                if one.ids_reused:
                    return f"a process without failwell sent its step {name_of(step)}"
                if one.sender and one.sender_key not in record.step_states:
                    return f"the step before {name_of(step)} ran {_ELSEWHERE}, and was not saved"
        gaps = (one.gap for one in record.attempts.values() if one.is_publisher)
        return "the journal may have missed members of its group" if any(gaps) else None

    def result_of(self, step: Step) -> str | None:
        """The blob that was written when its body last returned."""
        for one in sorted(self._attempts[step.id], key=lambda one: -one.attempt_number):
            name = f"{records.UNDO_RESULT}{one.step_key}:{one.attempt_number}"
            if one.step_key == self._assembly.step_keys.get(step.id) and name in self._record.blobs:
                return name
        return None

    def undos_of(self, step: Step) -> str:
        return records.UNDOS + self._assembly.step_keys.get(step.id, "")

    def unsaved(self, step: Step) -> str | None:
        """For a step with no saved result: why it should have had one."""
        attempts = self._attempts[step.id]
        # An older worker notes no queue, and no mark either.
        if any(one.gap or (one.start and not (one.destination or one.queue)) for one in attempts):
            return f"ran {_ELSEWHERE}, so its result was not saved"
        if step.id in self.undoable:
            dropped = step.started and self.undos_of(step) not in self._record.blobs
            if dropped or step.state == "succeeded":
                return "has no saved result: the journal missed it, or dropped it to stay small"
        return None

    def doubt(self, step: Step) -> str | None:
        """Why nobody knows whether it has done its work."""
        record, attempts = self._record, self._attempts[step.id]
        if step.state == "succeeded":
            return None
        errors = {one.error.type for one in attempts if one.error}
        died = "lost" in (step.state, *(one.state for one in step.attempts))
        died = died or any(records.CUT_OFF + one.step_key in record.blobs for one in attempts)
        if died or "WorkerLostError" in errors or any(one.interrupted for one in attempts):
            return "was lost"
        if "TimeLimitExceeded" in errors and step.id in self.undoable:
            return "was killed at its time limit"
        for one in attempts:
            key = f"{one.step_key}:{one.attempt_number}"
            if records.OVERRUN + key in record.fields:
                return "was running at the deadline, and is not known to have finished"
            if one.state == "cancelled" and one.start:
                return "was cancelled after it had begun"
            unseen = one.state == "cancelled" and record.finish_by == records.SWEEP
            if unseen or (records.LATE + key in record.fields and not one.start):
                return "was ended in a run that the journal has not followed throughout"
        return None


def name_of(step: Step) -> str:
    return f"{step.task}[{step.id}]"
