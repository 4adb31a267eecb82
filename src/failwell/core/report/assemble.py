"""From a journal record to a report."""

from collections.abc import Container
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import UNLOCK
from failwell.core.causes import Error
from failwell.core.records import Record, StepState
from failwell.core.report import audit
from failwell.core.report.graph import UNDO_ROOT, Graph
from failwell.core.report.history import DAMAGE, History
from failwell.core.report.run import AttemptReport, Branch, FailedItem, Fork, Run, Step, steps_in
from failwell.core.report.stall import stalls_in
from failwell.core.states import STEP_STATES, RunState, StepStatus, run_state, worst

#: Attempts after which a step that is not open has yet to end.
_NOT_YET = ("queued", "waiting", "running", "retried", "requeued", "replaced")
_CLOSED = StepState(status=records.CLOSED)
_NOT_BEGUN = AttemptRecord()
_TOO_LATE = "A cancel came too late: its last step had begun."
_UNHEARD = "A cancel did not hold: its steps ran while the journal was away."


def when(milliseconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc) if milliseconds else None


@dataclass
class Assembly:
    """A report, with what the engine needs to know about how it came from the record."""

    run: Run
    graph: Graph
    #: The key of each step's latest attempt.
    step_keys: dict[str, str]
    #: The undos and what they have led to, once a roll-back has begun.
    undos: list[Step] | None = None

    @property
    def current(self) -> list[Step]:
        """The steps that the run's fate depends on, in the direction that it is going."""
        return self.run.steps if self.undos is None else self.undos

    @property
    def verdict(self) -> RunState:
        """The state that the run has if it ends now."""
        if self.undos is None:
            return worst(step.outcome for step in self.run.steps)
        if held_up := [step.outcome for step in self.undos if step.holds_up]:
            return worst(held_up)
        return "failed" if any(step.state == "pending" for step in self.undos) else "rolled_back"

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
    """``live`` has the ids of the workers that are alive, if the caller knows them."""
    return _Assembler(record, live).build()


class _Assembler:
    def __init__(self, record: Record, live: Container[str] | None) -> None:
        self.record, self.live = record, live
        self.history = history = History(record)
        self.graph, self.recorded, self.gaps = history.graph, history.attempts, history.gaps
        self.running = record.head.state == "running"

    def build(self) -> Assembly:
        steps = {name: self._step(name, task) for name, task in self.graph.tasks.items() if task}
        step_keys = {
            name: recorded[-1].step_key for name, recorded in self.recorded.items() if recorded
        }
        if not self.record.is_undoing:
            tree = self._tree(self.graph, steps, over=not self.running)
            return Assembly(self._run(tree, []), self.graph, step_keys)
        forward, back = self.graph.split(UNDO_ROOT)
        undone = self._name_the_undone(steps)
        held_up = any(steps[name].holds_up for name in back.tasks if name in steps)
        tree = self._tree(back, steps, over=held_up or not self.running)
        undos = list(steps_in(tree))
        run = self._run(self._tree(forward, steps, over=True) + tree, undos)
        run.notes.extend(
            f"{step.task}[{step.id}] finished after it was given up, and has not been undone."
            for step in run.steps
            if step.id in forward.tasks and step.id not in undone and self._is_owed_an_undo(step)
        )
        return Assembly(run, self.graph, step_keys, undos)

    def _tree(self, graph: Graph, steps: dict[str, Step], over: bool) -> Branch:
        """``over`` says that no further step of it will be sent."""
        own = {name: steps[name] for name in graph.tasks if name in steps}
        tree = graph.tree(own, self.history.rank)
        skipped = self._skipped(list(steps_in(tree)), own, over)
        return _with_skipped(tree, skipped) if skipped else tree

    def _is_owed_an_undo(self, step: Step) -> bool:
        given_up = self.recorded.get(step.id, ()) if step.state in ("lost", "cancelled") else ()
        return any(one.undo and self.record.finished_late(one) for one in given_up)

    def _name_the_undone(self, steps: dict[str, Step]) -> set[str]:
        undone = set()
        try:
            for wave in self.record.get(records.UNDO_PLAN)["waves"]:
                for undo, of in wave.items():
                    steps[undo].notes.insert(0, f"Undoes {steps[of].task}[{of}].")
                    undone.add(of)
        except DAMAGE:
            self.record.note_damage()
        return undone

    def _step(self, step_id: str, task: str) -> Step:
        try:
            if recorded := self.recorded.get(step_id):
                return self._recorded_step(step_id, task, recorded)
        except DAMAGE:
            self.record.note_damage()
        return Step(step_id, task)

    def _recorded_step(self, step_id: str, task: str, recorded: list[AttemptRecord]) -> Step:
        last = recorded[-1]
        step_state = self.record.step_states.get(last.step_key, _CLOSED)
        attempts = _attempts(recorded, step_state)
        if last.state == "replaced":
            note = f"Takes the id of {last.task}, which replaced itself."
            return Step(step_id, task, attempts=attempts, notes=[note])
        shown = _shown(recorded, step_state)
        status = _status(shown, step_state)
        begun = _NOT_BEGUN if status == "pending" else shown
        items, failed_items = self._items(shown)
        return Step(
            id=step_id,
            task=last.task,
            state=status,
            error=begun.error,
            worker=begun.worker or None,
            started=when(begun.start),
            ended=when(begun.end),
            attempts=attempts,
            arguments=last.arguments,
            allowed=begun.allowed,
            cut=begun.cut,
            items=items,
            failed_items=failed_items,
            notes=[*map(str, shown.notes), *self._notes(last, step_state, recorded)],
        )

    def _items(self, attempt: AttemptRecord) -> tuple[dict[str, int], list[FailedItem]]:
        """The counts and the failures of its loops, as far as they can be read."""
        counts: dict[str, int] = {}
        try:
            if loops := attempt.loops:
                errors = list(filter(None, map(Error.load, loops["errors"])))
                counts = {str(name): int(count) for name, count in loops["counts"].items()}
                return counts, [FailedItem(str(key), errors[at]) for key, at in loops["failed"]]
            # It is running, or its process died with its counts.
            progress = self.record.get(records.PROGRESS + attempt.step_key)
            if progress.get("turn") == attempt.attempt_number:
                counts = {str(name): int(count) for name, count in progress["counts"].items()}
        except DAMAGE:
            self.record.note_damage()
        return counts, []

    def _notes(
        self, last: AttemptRecord, step_state: StepState, recorded: list[AttemptRecord]
    ) -> list[str]:
        notes = []
        orphaned = self.live is not None and records.worker_of(step_state.owner) not in self.live
        with_broker = (records.QUEUED, records.WAITING) if orphaned else (records.QUEUED,)
        if step_state.owner and step_state.status in with_broker and not last.gap:
            notes.append("Waiting for the broker to redeliver it.")
        if _failed_redo(last):
            notes.append(f"Redoing its failed items ended early: {last.error}")
        if any(map(self.record.finished_late, recorded)):
            notes.append("It finished late, after it had been given up.")
        return notes

    def _skipped(self, ordered: list[Step], steps: dict[str, Step], over: bool) -> set[str]:
        """The ids of the steps that can no longer run."""
        skipped: set[str] = set()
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
                skipped.add(step.id)
                doomed = True
            elif step.state == "pending" and not (step_state and step_state.open):
                if doomed or over:
                    skipped.add(step.id)
            blocked[step.id] = (
                doomed if step.id in skipped else step.halts or (doomed and step.state == "skipped")
            )
        return skipped

    def _ran_past_the_cancel(self) -> bool:
        cancelled = (one for one in self.record.attempts.values() if one.state == "cancelled")
        return any(map(self.record.finished_late, cancelled))

    def _run(self, tree: Branch, undos: list[Step]) -> Run:
        record, head, steps = self.record, self.record.head, list(steps_in(tree))
        suspects = [step for step in undos if step.holds_up] or steps
        verdict = worst(step.outcome for step in suspects)
        culprits = [step for step in suspects if step.outcome == verdict != "succeeded"]
        resumes = record.get("resumed").get("count", 0)
        try:
            state = run_state(head.state)
        except ValueError:
            state = verdict
            record.note_damage()
        history = audit.entries(record)
        stalls = list(stalls_in(record).values())
        if record.damaged:
            self.gaps.append("Part of this run's record is damaged.")
        notes = [f"This report has gaps. {gap}" for gap in dict.fromkeys(self.gaps)]
        if record.cancelled and self.running:
            notes.append("No further step starts. It ends once its running steps have.")
        elif state in ("succeeded", "partial") and history and history[-1].action == "cancel":
            notes.append(_UNHEARD if self._ran_past_the_cancel() else _TOO_LATE)
        if record.is_undoing and state != "rolled_back":
            rest = "" if self.running else " A resume goes on with the undos."
            notes.append(f"Its roll-back has begun, so nothing runs forward again.{rest}")
        elif not self.running and (why := record.get(records.NOT_UNDONE).get("why")):
            notes.append(f"It did not roll back by itself: {why}")
        notes += map(str, stalls[:1])
        if len(stalls) > 1:
            notes.append(f"It has {len(stalls):,} stalled steps in all.")
        return Run(
            id=head.id,
            state=state,
            steps=steps,
            cause=min(culprits, key=_ended, default=None),
            tree=tree,
            started=when(head.created) or datetime.now(timezone.utc),
            ended=None if self.running else when(audit.ended_at(record)),
            parent=record.fields.get("parent"),
            key=record.fields.get(records.KEY),
            resumes=resumes if isinstance(resumes, int) else 0,
            dismissed="dismissed" in record.fields and not self.running,
            history=history,
            stalled=stalls[0] if stalls else None,
            gaps=bool(self.gaps),
            notes=notes,
        )


def _ended(step: Step) -> float:
    return step.ended.timestamp() if step.ended else float("inf")


def _failed_redo(attempt: AttemptRecord) -> bool:
    return attempt.redo and attempt.state != "succeeded" and attempt.error is not None


def _shown(recorded: list[AttemptRecord], step_state: StepState) -> AttemptRecord:
    """A redo changes nothing unless it succeeds, whether it has failed, retried or handed on."""
    last = recorded[-1]
    if step_state.open and not _failed_redo(last):
        return last
    counts = (one for one in reversed(recorded) if not one.redo or one.state == "succeeded")
    return next(counts, last)


def _status(attempt: AttemptRecord, step_state: StepState) -> StepStatus:
    if step_state.open:
        return "running" if step_state.busy else "pending"
    if attempt.state == "handed":
        return "succeeded"
    if attempt.state in _NOT_YET:
        return "pending"
    return next((status for status in STEP_STATES if status == attempt.state), "failed")


def _with_skipped(branch: Branch, skipped: set[str]) -> Branch:
    def marked(item: Step | Fork) -> Step | Fork:
        if isinstance(item, Fork):
            return Fork([_with_skipped(inner, skipped) for inner in item.branches])
        return replace(item, state="skipped", error=None) if item.id in skipped else item

    return list(map(marked, branch))


def _attempts(recorded: list[AttemptRecord], step_state: StepState) -> list[AttemptReport]:
    """A delivery that crashed has no record of its own, so the step's state counts those."""
    last = recorded[-1]
    crashes = [AttemptReport(last.task, "lost") for _ in step_state.deaths.split()]
    attempts = [_attempt(attempt) for attempt in recorded if attempt.start]
    if crashes and (step_state.status == records.QUEUED or last.crashed_out):
        attempts[-1:] = crashes
    else:
        attempts[-1:-1] = crashes
    return attempts[-records.KEPT_ATTEMPTS :]


def _attempt(attempt: AttemptRecord) -> AttemptReport:
    return AttemptReport(
        task=attempt.task,
        state="replaced" if attempt.state == "handed" else attempt.state,
        worker=attempt.worker or None,
        started=when(attempt.start),
        ended=when(attempt.end),
        error=attempt.error,
    )
