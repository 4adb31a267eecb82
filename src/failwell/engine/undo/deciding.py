"""Decides what a roll-back would undo, and refuses one that cannot work. It changes nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

from kombu.exceptions import EncodeError

from failwell.context import AppContext
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.canvas import Sig
from failwell.core.payloads import MissingKey
from failwell.core.records import Record, dump
from failwell.core.redaction.redact import one_line, shorten
from failwell.core.report import audit
from failwell.core.report.assemble import Assembly
from failwell.core.report.run import Step
from failwell.core.undo import waves
from failwell.core.undo.doubts import Evidence, name_of
from failwell.core.undo.waves import Undo
from failwell.errors import FailwellError
from failwell.store.interface import Change, Store

#: The states that a run can be rolled back from.
ENDINGS = ("failed", "stopped", "cancelled")
_BY_HAND = "Undo it by hand, and pass not_done=[id]."


class Refusal(FailwellError):
    def __init__(self, run: str, why: str) -> None:
        super().__init__(one_line(f"Run {run} cannot be rolled back: {why}"))
        self.why = one_line(why)


class NothingToUndo(Refusal):
    """The one refusal that leaves no work behind."""


@dataclass(frozen=True)
class Answers:
    """What a person has found out about steps, by their ids."""

    done: Mapping[str, object] = field(default_factory=dict)
    not_done: frozenset[str] = frozenset()

    @classmethod
    def of(cls, done: object, not_done: object) -> "Answers":
        def typed(reference: object) -> str:
            return str(getattr(reference, "id", reference)).strip().lower()

        if not isinstance(done, Mapping | None):
            raise TypeError("done must have the form {step_id: result}.")
        many = isinstance(not_done, Iterable) and not isinstance(not_done, str)
        ids = cast(Iterable[object], not_done if many else [not_done] if not_done else [])
        return cls({typed(k): one for k, one in (done or {}).items()}, frozenset(map(typed, ids)))


def decide(
    context: AppContext, store: Store, record: Record, assembly: Assembly, answers: Answers
) -> Change:
    """The one write that turns a run round. No step of it may be open."""
    return _Decider(context, store, record, assembly, answers).change()


class _Decider:
    def __init__(
        self, context: AppContext, store: Store, record: Record, assembly: Assembly, told: Answers
    ) -> None:
        self.context, self.record, self.told = context, record, told
        self.run, self.evidence = assembly.run, Evidence(record, assembly)
        kinds = (records.UNDOS, records.UNDO_RESULT)
        self.saved = store.blobs(self.run.id, [n for n in record.blobs if n.startswith(kinds)])
        self.calls: dict[str, bytes] = {}
        self.remarks: list[str] = []

    def refuse(self, why: str, step: Step | None = None) -> Refusal:
        return Refusal(self.run.id, f"its step {name_of(step)} {why}" if step else why)

    def change(self) -> Change:
        if why := self.evidence.blindness():
            raise self.refuse(f"{why}. Undo it by hand, and dismiss it.")
        self._check_answers()
        undos = {step.id: self._undos(step) for step in self.run.steps}
        if not self.evidence.undoable:
            raise NothingToUndo(self.run.id, "none of its steps is undoable. Resume or dismiss it.")
        change = _closing(self.record)
        change.blobs.update(self.calls)
        change.fields[records.UNDO_PLAN] = waves.plan(waves.arrange(self.run.tree, undos))
        change.fields.update(audit.fields_for(self.record, roll_back="; ".join(self.remarks)))
        return change

    def _check_answers(self) -> None:
        done, not_done = self.told.done.keys(), self.told.not_done
        if both := done & not_done:
            raise self.refuse(f"{shorten(min(both), 80)} is given as both done and not done.")
        if strays := (done | not_done) - {step.id.lower() for step in self.run.steps}:
            raise self.refuse(f"{shorten(min(strays), 80)} is the id of none of its steps.")

    def _undos(self, step: Step) -> list[Undo]:
        if not (result := self._result(step)):
            return []
        name, payloads = self.evidence.undos_of(step), self.context.payloads
        if name not in self.saved:
            if step.id in self.evidence.undoable or self.evidence.unsaved(step):
                raise self.refuse(f"has no saved undo. {_BY_HAND}", step)
            return []
        found = []
        for index, signature in enumerate(cast(list[Sig], self._read(step, name))):
            found.append(
                Undo(tickets.run_id(self.run.id, step.id, index), signature["task"], step.id)
            )
            serializer = payloads.decode_message(self.saved[name]).serializer
            try:
                call = payloads.encode_call(signature, result, serializer)
            except EncodeError as error:
                raise self.refuse(f"cannot be given the result in done: {error}.", step) from None
            self.calls[records.UNDO_CALL + found[-1].id] = call
        return found

    def _result(self, step: Step) -> list[object]:
        """Empty if the step is not to be undone."""
        evidence, told, typed = self.evidence, self.told, step.id.lower()
        name, doubt = evidence.result_of(step), evidence.doubt(step)
        if name and (result := self._read(step, name)):
            if typed in told.not_done:
                raise self.refuse("has done its work, and its result is saved. Leave it out.", step)
            return result
        unsaved = evidence.unsaved(step)
        if name:
            unsaved = "gave a result that is over failwell_max_message_bytes, or cannot be encoded"
        if typed in told.done or typed in told.not_done:
            if not (doubt or unsaved):
                raise self.refuse(f"is in no doubt: it is {step.state}. Leave it out.", step)
            done = typed in told.done
            self.remarks.append(f"{name_of(step)} is taken as {'done' if done else 'not done'}")
            return [told.done[typed]] if done else []
        if doubt and not name:
            ask = "Find out, and pass done={id: result} or not_done=[id]."
            raise self.refuse(f"{doubt}, so it may have done its work. {ask}", step)
        if unsaved:
            given = "Or pass done={id: result}." * (evidence.undos_of(step) in self.saved)
            raise self.refuse(f"{unsaved}. {_BY_HAND} {given}".strip(), step)
        return []

    def _read(self, step: Step, name: str) -> list[object]:
        try:
            return list(cast(list[object], self.context.payloads.decode_value(self.saved[name])))
        except MissingKey as error:
            raise self.refuse(f"cannot be read here. {error}", step) from None
        except Exception as error:
            why = f"was saved in a form that cannot be read ({type(error).__name__})."
            raise self.refuse(why, step) from None


def _closing(record: Record) -> Change:
    """Shuts each way forward, in terms that an older failwell obeys too.

    No message is left to resume from. One that is still on its way finds its step closed, or its
    sender fenced.
    """
    change = Change(state="running", cancelled=False, finish_by=records.FINISH)
    change.blobs.update(dict.fromkeys(record.blobs))
    change.fields.update(
        dict.fromkeys(record.fields.keys() & {records.STALLED, records.NOT_UNDONE})
    )
    for step_key, state in record.step_states.items():
        if state.status != records.CLOSED:
            change.step_states[step_key] = state._replace(status=records.CLOSED)
    for one in record.attempts.values():
        if (fence := f"{records.FENCE}{one.step_key}:{one.attempt_number}") not in record.fields:
            change.fields[fence] = "undo"
    if records.STARTED in record.fields:
        change.fields[records.STARTED] = dump({"flags": ""})  # Undos have no deadline.
    return change
