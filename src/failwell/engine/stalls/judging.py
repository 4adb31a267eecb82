"""Tells from its queue's log whether a step waits in vain, and keeps its run's cause true."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import random
from typing import Literal

from failwell.context import AppContext
from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.message import moment
from failwell.core.records import Record, StepState, dump
from failwell.core.report.assemble import assemble
from failwell.core.report.stall import Reason, Stall, stalls_in
from failwell.core.report.verdict import Summary
from failwell.engine import alerts, jobs
from failwell.engine.containment import Contained
from failwell.engine.stalls.queues import Lookout, QueueLog, interval
from failwell.engine.step import orphans
from failwell.store.interface import CAUSE, Change

#: In milliseconds: for how long a queue stays failwell's after its last worker has gone.
_OURS_FOR = 86_400_000
#: In milliseconds: what each run that waits in a queue adds to the longest pause of the others.
_PAUSE_A_RUN = 100
#: In milliseconds: what ``start`` is given to send each message, which it has recorded first.
_TO_SEND = 10

#: A step that went to another service, or that the broker dropped at its ``expires``, is no stall.
Fate = Reason | Literal["elsewhere", "expired"]


@dataclass
class Judgement:
    #: By step key.
    fates: dict[str, Fate] = field(default_factory=dict)
    #: No step is open, and whatever else the run had sent has left its queue unseen.
    settled: bool = False
    #: A consumer without failwell may have run a step whose message is gone.
    shared: bool = False
    #: In milliseconds: by when the run must be judged again. ``None`` for any time.
    pause: int | None = None
    #: The id and task of a step whose sending the journal missed.
    unseen: tuple[str, str] | None = None
    #: Since when steps have waited, by what they wait after, where the run's own times cannot say.
    since: dict[str, int] = field(default_factory=dict)


def _wait_of(state: StepState, step: AttemptRecord) -> str:
    """Its name in ``Judgement.since``."""
    return f"{step.sender or step.step_key} {state.pack()}"


class Judge:
    def __init__(self, context: AppContext, lookout: Lookout, run: Record) -> None:
        self._context, self._lookout, self._run = context, lookout, run
        self._after = int(context.settings.stalled_after * 1000)
        self._noted = run.get(records.STALLED).get("since") or {}
        self._found = Judgement(shared="shared" in run.get(records.STALLED))
        self._stalls = stalls_in(run)

    def judge(self) -> Judgement:
        run, found = self._run, self._found
        if run.cancelled or jobs.resume_under_way(run):
            return found
        waiting = run.open_attempts()
        for state, step in waiting:
            if state.busy or not step.destination:
                continue
            eta = int(1000 * (moment(step.eta) or 0))
            noted = state.status == records.WAITING
            if eta > run.now or (noted and self._lookout.is_with_a_worker(state.owner)):
                self._again(max(0, eta - run.now), 0)
            elif log := self._lookout.log(step.destination):
                self._judge_step(state, step, log, eta, alone=len(waiting) == 1)
            else:
                self._keep_as_it_was(state, step)
        if run.only_polls and run.silent_publisher:
            self._judge_the_uncounted()
        elif not waiting:
            self._judge_the_unseen()
        self._spare_the_moved()
        return found

    def _spare_the_moved(self) -> None:
        """The run was read before its queues and workers were, and a step may have come since."""
        run, fates = self._run, self._found.fates
        if new := fates.keys() - self._stalls.keys():
            latest = self._context.store.load(run.head.id)
            for step_key in new:
                if not latest or latest.step_states.get(step_key) != run.step_states[step_key]:
                    del fates[step_key]
                    self._again(0, 0)

    def _again(self, wait: int, depth: int) -> None:
        """At random, so that some of a long backlog's runs are always about to be judged."""
        crowd = min(depth, self._lookout.running) if depth > 1 else 0
        pause = wait + interval(self._context) + int(random() * crowd * _PAUSE_A_RUN)
        self._found.pause = min(pause, self._found.pause or pause)

    def _keep_as_it_was(self, state: StepState, step: AttemptRecord) -> None:
        """The broker is away, which must neither end a stall nor begin the wait for one again."""
        if (name := _wait_of(state, step)) in self._noted:
            self._found.since[name] = self._noted[name]
        if stall := self._stalls.get(step.step_key):
            self._found.fates[step.step_key] = stall.reason
        else:
            self._again(0, self._lookout.running)

    def _judge_step(
        self, state: StepState, step: AttemptRecord, log: QueueLog, eta: int, alone: bool
    ) -> None:
        run, dead = self._run, state.status == records.WAITING
        # On the store's clock, a time by which its message was with the broker.
        name = _wait_of(state, step)
        sent = int(self._noted.get(name, run.now if dead else run.head.updated))
        since = max(sent, int(run.get(records.RESUMED).get("at", 0)))
        # A message that a worker had is first put back.
        since = max(eta, since + 2 * self._context.lease * bool(state.owner))
        if fate := self._fate(state, step, log, since) or self._newer_stall(step, log):
            self._found.fates[step.step_key] = fate
        else:
            self._again(0, log.depth)
        # Other steps, or a second start, move the run's time on; a worker's death does not.
        if dead or not alone or fate:
            self._found.since[name] = sent

    def _newer_stall(self, step: AttemptRecord, log: QueueLog) -> Reason | None:
        """A slow round may go by an earlier look than the one by which another has noted it."""
        stall = self._stalls.get(step.step_key)
        if stall and log.looked < stall.since.timestamp() * 1000 + interval(self._context):
            self._again(0, log.depth)
            return stall.reason
        return None

    def _fate(
        self, state: StepState, step: AttemptRecord, log: QueueLog, since: int
    ) -> Fate | None:
        long_ago = log.looked - self._after
        if since > long_ago:
            return None
        unheard = 0 < log.unheard <= long_ago and (log.depth or log.stuck > since)
        is_back = state.owner and log.unheard and log.depth
        if is_back or not self._has_left(step, log, since, long_ago):
            return "no_consumer" if unheard else None
        told = self._lookout.told_by(step.destination, long_ago)
        if step.step_key not in self._stalls and not self._has_left(step, log, since, told):
            return None
        if self._lookout.is_at_a_stranger(step.id):
            return None
        shared = log.others > since or bool(self._lookout.strangers_on(step.destination))
        expired = 0 < (moment(step.expires) or 0) * 1000 <= self._run.now
        unsure = shared or log.rough  # There a worker without failwell leaves no sign.
        if expired and not (unsure or step.start or self._run.finish_by == records.SWEEP):
            return "expired"
        # Redis does not show a consumer that is no Celery worker, but this app has not its task.
        unseen = not self._lookout.shows_consumers and self._context.task(step.task) is None
        foreign = shared or (unseen and log.stuck < since)
        if foreign and not state.owner and log.ours < since - _OURS_FOR:
            older = any(one.queues is None for one in self._lookout.workers.values())
            return None if older else "elsewhere"
        self._found.shared |= unsure
        return "message_gone"

    def _has_left(self, step: AttemptRecord, log: QueueLog, since: int, by: int) -> bool:
        context, run = self._context, self._run
        if run.latest(step.sender.partition(":")[0]).task == "failwell.start":
            since = max(since, run.head.created + _TO_SEND * len(run.step_states))
        if log.has_left(since, by, any_priority=True):
            return True
        if log.has_left(since, by):
            with suppress(Exception):  # Without its message, it may have any priority.
                saved = orphans.saved_message(context, self._run.head.id, step.step_key)
                priority = context.payloads.decode_message(saved or b"").properties.get("priority")
                return (priority or 0) == (context.app.conf.task_default_priority or 0)
        return False

    def _judge_the_uncounted(self) -> None:
        """Its publisher has died, and nothing shows whether it had sent every member."""
        run, since = self._run, self._run.now - self._run.silence()
        self._again(0, self._lookout.running)
        if since <= run.now - self._after and all(
            not log or log.stuck == log.looked or log.seems_to_have_left(since, log.looked)
            for log in self._lookout.every_log(run).values()
        ):
            self._found.unseen = run.head.id, "celery.group"

    def _judge_the_unseen(self) -> None:
        """For a run that only its plan says is not over. The rest may be in any queue."""
        run, found, lookout = self._run, self._found, self._lookout
        self._again(0, lookout.running)
        if run.now - run.head.updated < self._after:
            return
        logs = lookout.every_log(run)
        if not all(
            log and log.has_left(run.head.updated, lookout.told_by(queue, log.looked - self._after))
            for queue, log in logs.items()
        ):
            return
        pending = [step for step in assemble(run).run.steps if step.state == "pending"]
        if any(lookout.is_at_a_stranger(one.id) for one in pending):
            return
        # What follows a step that went to another service is that service's to send.
        left_by = (logs.get(one.destination) for one in run.attempts.values() if one.gap)
        foreign = any(log and log.ours < run.head.created - _OURS_FOR for log in left_by)
        found.settled = foreign or not pending
        found.unseen = None if found.settled else (pending[0].id, pending[0].task)
        found.pause = None


def note(context: AppContext, run: Record, judgement: Judgement) -> bool:
    """Writes what has changed, and says whether the run has joined or left a cause."""
    before = run.get(records.STALLED)
    steps: dict[str, list[str]] = {
        step_key: [run.step_states[step_key].pack(), fate]
        for step_key, fate in sorted(judgement.fates.items())
        if fate in ("no_consumer", "message_gone")
    }
    if judgement.unseen:
        steps["unseen"] = ["", "unrecorded", *judgement.unseen]
    noted: dict[str, object] = {"since": judgement.since} if judgement.since else {}
    if steps:
        noted |= {"at": before.get("at", run.now), "steps": steps}
        noted |= {"shared": True} if judgement.shared else {}
    if noted == before:
        return False
    return write(context, run, dump(noted) if noted else None)


def write(context: AppContext, run: Record, text: str | None) -> bool:
    """Changes the field that notes a run's stalls, and its cause to match."""
    after = replace(run, fields=run.fields | {records.STALLED: text or "{}"})
    stall = next(iter(stalls_in(after).values()), None)
    change = Change(fields={records.STALLED: text}, if_running=True)
    causes = {stall.cause["id"]: stall.cause} if stall else {}
    tagged = {tag.removeprefix(CAUSE) for tag in run.tags if tag.startswith(CAUSE)}
    if tagged != causes.keys() and (stall or "steps" in run.get(records.STALLED)):
        change = replace(change, summary=dump(_summary(run, stall)) if stall else "")
        return bool(alerts.update(context, context.store, run, change, causes))
    context.store.update(run.head.id, change)
    return False


def _summary(run: Record, stall: Stall) -> Summary:
    error = stall.error
    cause = {"id": stall.step, "task": stall.task, "state": "stalled"}
    cause |= {"type": error.type, "message": error.message}
    return Summary(id=run.head.id, state="running", cause=cause, counts={})


def without_workers(context: AppContext, run: Record | None = None) -> bool:
    """With no worker alive, whoever asks about a run, or about them all, judges in their place.

    Returns whether that has changed anything.
    """
    store, moved = context.store, False
    if run and (run.head.state != "running" or run.silence() < interval(context)):
        return False
    if store.workers():
        return False
    looking = Contained("look for stalls in", "the journal", context.namespace)
    with looking, Lookout(context) as lookout:
        due = (store.load(head.id) for head in (() if run else store.due(200, context.lease // 3)))
        for one in filter(None, [run] if run else due):
            if one.head.state == "running":
                moved |= note(context, one, Judge(context, lookout, one).judge())
    return moved
