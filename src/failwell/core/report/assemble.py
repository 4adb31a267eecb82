"""From a journal record to a report."""

from collections.abc import Container
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import UNLOCK
from failwell.core.causes import Error
from failwell.core.records import Record
from failwell.core.report.graph import Graph
from failwell.core.report.history import DAMAGE, History
from failwell.core.report.run import Attempt, Branch, FailedItem, Run, Step, steps_in
from failwell.core.states import STEP_STATES, RunState, run_state, worst

#: Attempts after which the step itself is still to come.
_NOT_YET = ("queued", "waiting", "retried", "requeued", "replaced")


def when(milliseconds: Any) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc) if milliseconds else None


@dataclass
class Assembly:
    """A report, with what the actions need to know about how it came from the record."""

    run: Run
    graph: Graph
    #: The token behind each step's latest attempt.
    step_keys: dict[str, str]

    @property
    def verdict(self) -> RunState:
        """The state that the run has if it ends now."""
        return worst(step.outcome for step in self.run.steps)

    def _below(self, tops: set[str]) -> set[str]:
        """These steps and all that come after them."""
        found = set(tops)
        joins: dict[str, bool] = {}

        def is_below(name: str) -> bool:
            if self.graph.tasks[name] is None and name not in joins:
                joins[name] = False
                joins[name] = any(map(is_below, self.graph.before(name)))
            return name in found or joins.get(name, False)

        for step in self.run.steps if tops else ():
            if any(map(is_below, self.graph.before(step.id))):
                found.add(step.id)
        return found

    def first_unjoined(self, pending: list[Step]) -> Step | None:
        """The body of a chord whose members have all passed on a result, if it is among these."""
        steps = {step.id: step for step in self.run.steps}
        if any(step.task == UNLOCK and step.halts for step in self.run.steps):
            return None  # That is why, and a resume polls again.
        for step in pending:
            joins = [name for name in self.graph.before(step.id) if name not in steps]
            members = [steps.get(name) for join in joins for name in self.graph.before(join)]
            if members and all(one and one.started and not one.halts for one in members):
                return step
        return None

    def after(self, step_id: str) -> list[Step]:
        below = self._below({step_id}) - {step_id}
        return [step for step in self.run.steps if step.id in below]

    def finals(self, links_count: bool = False) -> "Final | None":
        """The step, or the nested list of steps, whose results are the workflow's value."""
        aside = set() if links_count else self._below(self.graph.linked)
        polls = {step.id for step in self.run.steps if step.task == UNLOCK}
        return _finals(self.run.tree, aside | polls)


Final = Step | list["Final"]


def _finals(branch: Branch, aside: set[str]) -> Final | None:
    for item in reversed(branch):
        if isinstance(item, Step):
            if item.id not in aside:
                return item
        elif found := [end for inner in item.branches if (end := _finals(inner, aside))]:
            return found if len(found) > 1 else found[0]
    return None


def flat(final: Final | None) -> list[Step]:
    if isinstance(final, list):
        return [step for part in final for step in flat(part)]
    return [final] if final else []


def assemble(record: Record, live: Container[str] | None = None) -> Assembly:
    """``live`` has the boots of the workers that are alive, if the caller knows them."""
    return _Assembler(record, live).build()


class _Assembler:
    def __init__(self, record: Record, live: Container[str] | None) -> None:
        self.record, self.live = record, live
        self.history = history = History(record)
        self.graph, self.recorded, self.gaps = history.graph, history.attempts, history.gaps
        self.running = record.head.state == "running"

    def build(self) -> Assembly:
        steps = {name: self._step(name, task) for name, task in self.graph.tasks.items() if task}
        tree = self.graph.tree(steps, self.history.rank)
        ordered = list(steps_in(tree))
        self._skip(ordered, steps)
        step_keys = {
            name: recorded[-1].step_key for name, recorded in self.recorded.items() if recorded
        }
        return Assembly(self._run(ordered, tree), self.graph, step_keys)

    def _step(self, step_id: str, task: str) -> Step:
        step = Step(step_id, task)
        try:
            if recorded := self.recorded.get(step_id):
                self._fill(step, recorded)
        except DAMAGE:
            self.record.note_damage()
        return step

    def _fill(self, step: Step, recorded: list[AttemptRecord]) -> None:
        last = recorded[-1]
        step_state = self.record.step_states.get(
            last.step_key, records.StepState(status=records.CLOSED)
        )
        crashes = [Attempt(last.task, "lost") for _ in step_state.deaths.split()]
        attempts = [_attempt(attempt) for attempt in recorded if attempt.start]
        if step_state.status == records.QUEUED or last.crashed_out:
            attempts = attempts[:-1] + crashes if crashes else attempts
        else:
            attempts[-1:-1] = crashes
        step.attempts = attempts[-records.KEPT_ATTEMPTS :]
        if last.state == "replaced":
            step.notes.append(f"Takes the id of {last.task}, which replaced itself.")
            return
        step.task, step.arguments = last.task, last.arguments
        shown = next((attempt for attempt in reversed(recorded) if not _failed_redo(attempt)), last)
        step.state = self._state(shown, step_state)
        if step.state != "pending":
            latest = _attempt(shown)
            step.worker, step.started, step.ended = latest.worker, latest.started, latest.ended
            step.error = latest.error
            step.allowed, step.cut = shown.allowed, shown.cut
        _add_items(step, shown)
        step.notes += [str(note) for note in shown.notes]
        step.notes += self._notes(last, step_state, recorded)

    def _state(self, attempt: AttemptRecord, step_state: records.StepState) -> Any:
        if step_state.open:
            return "running" if step_state.status in records.BUSY else "pending"
        state = attempt.state
        if state == "handed":
            return "succeeded"
        if state in _NOT_YET or state == "running":
            return "pending"
        return state if state in STEP_STATES else "failed"

    def _notes(
        self, last: AttemptRecord, step_state: records.StepState, recorded: list[AttemptRecord]
    ) -> list[str]:
        notes = []
        orphan = self.live is not None and records.worker_of(step_state.owner) not in self.live
        if step_state.owner and step_state.status == (records.WAITING if orphan else None):
            step_state = step_state._replace(status=records.QUEUED)
        if step_state.owner and step_state.status == records.QUEUED and not last.gap:
            notes.append(
                "Waiting for the broker to redeliver it; on Redis, after a worker's death, that "
                "takes until the visibility timeout."
            )
        if _failed_redo(last):
            notes.append(f"Redoing its failed items ended early: {_attempt(last).error}")
        if any(
            records.LATE + f"{r.step_key}:{r.attempt_number}" in self.record.fields
            for r in recorded
        ):
            notes.append("It finished late, after it had been given up; that continued nothing.")
        return notes

    def _skip(self, ordered: list[Step], steps: dict[str, Step]) -> None:
        """Marks the steps that can no longer run."""
        blocked: dict[str, bool] = {}

        def is_blocked(name: str) -> bool:
            if name not in blocked and name not in steps:
                blocked[name] = False
                blocked[name] = any(map(is_blocked, self.graph.before(name)))
            return blocked.get(name, False)

        poll_failed = any(step.task == UNLOCK and step.halts for step in ordered)
        for step in ordered:
            recorded = self.recorded.get(step.id)
            step_state = self.record.step_states.get(recorded[-1].step_key) if recorded else None
            doomed = any(map(is_blocked, self.graph.before(step.id)))
            if (doomed or poll_failed) and step.state == "failed" and step_state is None:
                # Guessed from the result backend, where a skipped step looks like a failed one.
                step.state, step.error, doomed = "skipped", None, True
            if step.state == "pending" and not (step_state and step_state.open):
                if doomed or not self.running:
                    step.state = "skipped"
            blocked[step.id] = step.halts or (doomed and step.state == "skipped")

    def _run(self, steps: list[Step], tree: Branch) -> Run:
        record, head = self.record, self.record.head
        verdict = worst(step.outcome for step in steps)
        culprits = [step for step in steps if step.outcome == verdict != "succeeded"]
        resumes = record.get("resumed").get("count", 0)
        try:
            state = run_state(head.state)
        except ValueError:
            state = verdict
            record.note_damage()
        # Dismissing a run updates it, so it notes when the run had ended.
        ended = record.get("dismissed").get("ended")
        if record.damaged:
            self.gaps.append("Part of this run's record is damaged.")
        notes = [f"This report has gaps. {gap}" for gap in dict.fromkeys(self.gaps)]
        if record.cancelled and self.running:
            notes.append("Cancelled: it ends once its running and queued steps are settled.")
        return Run(
            id=head.id,
            state=state,
            steps=steps,
            cause=min(culprits, key=_ended, default=None),
            tree=tree,
            started=when(head.created) or datetime.now(timezone.utc),
            ended=None if self.running else when(ended if isinstance(ended, int) else head.updated),
            parent=record.fields.get("parent"),
            resumes=resumes if isinstance(resumes, int) else 0,
            dismissed="dismissed" in record.fields and not self.running,
            gaps=bool(self.gaps),
            notes=notes,
        )


def _ended(step: Step) -> float:
    return step.ended.timestamp() if step.ended else float("inf")


def _failed_redo(attempt: AttemptRecord) -> bool:
    return attempt.redo and attempt.state != "succeeded" and attempt.error is not None


def _attempt(attempt: AttemptRecord) -> Attempt:
    return Attempt(
        task=attempt.task,
        state="replaced" if attempt.state == "handed" else attempt.state,
        worker=attempt.worker or None,
        started=when(attempt.start),
        ended=when(attempt.end),
        error=attempt.error,
    )


def _add_items(step: Step, attempt: AttemptRecord) -> None:
    if loops := attempt.loops:
        errors = list(filter(None, map(Error.load, loops["errors"])))
        step.items = {str(name): int(count) for name, count in loops["counts"].items()}
        step.failed_items = [FailedItem(str(key), errors[index]) for key, index in loops["failed"]]
