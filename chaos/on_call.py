"""Plays the person on call: looks at each run that ends or stalls, and acts until it is over.

All that it is told goes into the diary, where the checker takes it as a claim and not as the truth.
"""

import re
import time
from dataclasses import dataclass, field

from celery import states

import failwell
from chaos.flows import HANDLER, POLL, Flow
from failwell.adapters.outages import is_outage
from failwell.context import AppContext

#: How often it acts on one run, and is refused, before it leaves the run to the checker.
MOST_ACTS, MOST_REFUSALS = 12, 4
_QUESTION = re.compile(r"its step \S+\[(\S+)\] .*may have done its work")


@dataclass
class Case:
    flow: Flow
    #: The sending that was accepted. Until there is one, the workflow is left alone.
    edition: int | None = None
    heard: float = field(default_factory=time.time)
    due: float = 0
    #: Each call of its handler, and the states of those since the last act.
    calls: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    #: Names the last ending that was looked at.
    turn: tuple | None = None
    endings: int = 0
    acts: int = 0
    refusals: int = 0
    cancelled: bool = False
    #: A look has found that it succeeded. From then on it may be pruned.
    succeeded: bool = False
    entries: list[dict] = field(default_factory=list)


class Operator:
    def __init__(self, cluster, patience):
        self.options, self.diary, self.app = cluster.options, cluster.diary, cluster.client()
        self.patience = patience
        #: By number: the workflows that are not over.
        self.cases = {}
        #: The highest number of a workflow that a worker has had.
        self.reached = 0
        #: In seconds: how often it looks at a run whose handler has not been called.
        self.interval = self.options.stalled_after / 4
        #: When the faults ended.
        self.calm_since = float("inf")
        self._read, self._next_list = 0, 0

    def round(self):
        self._follow()
        for case in list(self.cases.values()):
            if case.edition is not None and case.due <= time.time():
                case.due = time.time() + self.interval
                try:
                    self._attend(case)
                except Exception as error:
                    self._was_refused(case, error)

    def _was_refused(self, case, error):
        if isinstance(error, failwell.JournalUnavailable) or is_outage(error):
            case.due = time.time() + self.options.lease / 5
            return
        self.diary.write("denied", flow=case.flow.number, error=repr(error)[:400])
        case.refusals += 1
        if case.refusals > MOST_REFUSALS:
            self._close(case)

    def _follow(self):
        new = self.diary.read()[self._read :]
        self._read += len(new)
        for entry in new:
            case = self.cases.get(entry.get("flow"))
            if not case or "worker" not in entry or entry.get("step") == POLL:
                continue
            case.heard = entry["at"]
            case.entries.append(entry)
            self.reached = max(self.reached, entry["flow"])
            if "call" in entry and entry["call"] not in case.calls:
                case.calls.add(entry["call"])
                case.told.add(entry["state"])
                case.due = 0

    def _attend(self, case):
        flow = case.flow
        if flow.kind == "cancel" and not case.cancelled:
            self._cancel(case)
            return
        run = self.report(case)
        wait = self.patience + max(step.countdown for step in flow.steps.values())
        if run is None and case.succeeded:
            if "succeeded" in case.told or self._is_silent(case, self.patience):
                self._close(case)
        elif run is None or run.state == "running":
            if run and run.stalled:
                self._look(case, run)
                self._act(case, "resume-stalled", lambda: self._resume(run))
            elif self._is_silent(case, wait):
                self._look(case, run)
                self._close(case)
        elif case.turn == (turn := (run.resumes, _is_undoing(run))):
            self._answer(case, run)  # The last try came to nothing.
        elif run.state in case.told or self._is_silent(case, self.patience):
            self._look(case, run)
            case.turn, case.told, case.endings = turn, set(), case.endings + 1
            self._answer(case, run)
        elif run.state == "succeeded" and not case.succeeded:
            self._look(case, run)  # It may be pruned before its handler is called.
            case.succeeded = True

    def _is_silent(self, case, seconds):
        return time.time() > max(case.heard, self.calm_since) + seconds

    def _answer(self, case, run):
        to_redo = any(step.failed_items for step in run.steps)
        if run.state in ("succeeded", "rolled_back") or (run.state == "partial" and not to_redo):
            self._close(case)
            return
        self.diary.open(f"{case.flow.number}-mended-{case.endings}")
        if case.flow.kind.startswith("roll-back") and not _is_undoing(run):
            self._act(case, "roll-back", lambda: self._roll_back(case, run))
        else:
            self._act(case, "resume", lambda: self._resume(run))

    def _act(self, case, what, action):
        self.diary.write(what, flow=case.flow.number)
        case.heard = time.time()
        action()
        case.acts += 1
        if case.acts > MOST_ACTS:
            self._close(case)

    def _close(self, case):
        del self.cases[case.flow.number]

    def _resume(self, run):
        failwell.resume(run.id, rerun_lost=True, app=self.app)

    def _cancel(self, case):
        self.diary.write("cancel", flow=case.flow.number)
        answer = failwell.cancel(key_of(case.flow), app=self.app)
        self.diary.write("cancelled", flow=case.flow.number, answer=answer)
        case.cancelled, case.due = True, 0 if case.told else case.due

    def _roll_back(self, case, run):
        """Answers each question from the diary, as a person would from the ledger."""
        done, not_done = {}, []
        while True:
            try:
                return failwell.roll_back(run.id, done=done, not_done=not_done, app=self.app)
            except failwell.FailwellError as refusal:
                if not (asked := _QUESTION.search(str(refusal))) or asked[1] in (*done, *not_done):
                    raise
            met = (one for one in case.entries if one["event"] == "received")
            name = [one["step"] for one in met if one["id"] == asked[1]][-1]
            ends = [one for one in case.entries if one.get("step") == name and "outcome" in one]
            if any(end["outcome"] == "ok" for end in ends):
                done[asked[1]] = case.flow.result_of(name)
            else:
                not_done.append(asked[1])
                self.diary.write("not-done", flow=case.flow.number, step=name)

    def report(self, case):
        for name in case.flow.steps:
            try:
                return failwell.report(case.flow.task_id(name, case.edition), app=self.app)
            except failwell.UnknownRun:
                continue
        return None

    def _look(self, case, run):
        flow, backend = case.flow, self.app.backend
        ids = [flow.task_id(name, case.edition) for name in flow.finals]
        metas = [backend.get_task_meta(one, False) for one in ids]
        look = {"answers": [meta["status"] for meta in metas], "state": run and run.state}
        if all(meta["status"] == states.SUCCESS for meta in metas):
            values = [meta["result"] for meta in metas]
            look["value"] = values if flow.is_group else values[0]
        if run and run.state != "succeeded":
            look["report"], look["undoing"] = _describe(run), _is_undoing(run)
            look["cut_off"] = list(filter(None, map(_cut_off, run.steps)))
            look["stalled"] = run.stalled and run.stalled.step
        self.diary.write("look", flow=flow.number, **look)

    def see_to_handlers(self):
        """A handler is a run of its own, which can stall too."""
        if time.time() < self._next_list:
            return
        self._next_list = time.time() + self.interval
        try:
            for run in failwell.runs(state="running", task=HANDLER, app=self.app):
                if run.stalled:
                    self.diary.write("handler-stalled", report=_describe(run))
                    self._resume(run)
        except Exception as error:
            self.diary.write("unanswered", error=repr(error)[:200])

    def list_the_rest(self):
        """A run that was over may have been opened again since."""
        for run in failwell.runs(state=["running", "failed", "stopped", "cancelled"], app=self.app):
            for ours in filter(None, (re.match(r"w(\d+)-", step.id) for step in run.steps)):
                about = {"flow": int(ours[1]), "id": ours.string, "state": run.state}
                self.diary.write("left", **about, report=_describe(run))
                break

    def journal_of(self, flow, edition):
        """The journal's own record, for whoever debugs a violation."""
        run = self.report(Case(flow, edition))
        return run and AppContext.of(self.app).store.load(run.id)


def key_of(flow):
    return f"key-{flow.number}"


def _is_undoing(run):
    return any(entry.action == "roll_back" for entry in run.history)


def _cut_off(step):
    # A loop stays succeeded however a redo of its failed items ends.
    redone = step.state == "succeeded" and step.failed_items and step.attempts
    last = step.attempts[-1] if redone else step
    timed_out = last.state == "failed" and last.error and "TimeLimit" in last.error.type
    if last.state == "lost" or timed_out:
        # A resume forgets earlier crashes, so two losses can come after as many attempts.
        which = {"attempt": len(step.attempts), "why": last.error and last.error.message[:40]}
        return {"id": step.id, "state": last.state, **which}
    return None


def _describe(run):
    lines = [f"run {run.id} {run.state} {run.stalled or ''}", *run.notes]
    for step in run.steps:
        error = str(step.error)[:160] if step.error else ""
        parts = [step.id, step.state, step.worker, error, *step.notes]
        lines.append(" ".join(filter(None, parts)))
    return lines
