"""Work that is owed to a run, and outlives the process that owed it.

A job is written together with the decision that calls for it, and whoever wrote it does it at once.
If that process dies or meets an outage, the job falls due, and any worker takes it up
(``maintenance/job_runner.py``). So each kind of job must be safe to repeat.

A job either holds a step open, and is due when its owner's lease runs out; or it belongs to a run
that has ended, and is due at that run's next sweep; or it is a memo, due at a time that no backlog
of sweeps can put off.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from failwell import points
from failwell.context import AppContext
from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.records import Record, StepState, dump
from failwell.store.interface import Change, Close, Orphan, Store, Swap, Verdict

#: ``ending``, ``value``, ``retry`` and ``call`` are what an outage kept an attempt from passing on.
Kind = Literal[
    "on_end", "erase", "resume", "ending", "value", "retry", "call",
    "send", "deadline", "alert", "batch",
]  # fmt: skip
#: These have a time of their own. A batch belongs to no run.
_TIMED: tuple[Kind, ...] = ("send", "deadline", "alert", "batch")
_MEMO = "job"
#: In milliseconds. A resume that is silent for longer is taken over.
LEASE = 4000
_RESUME = "resuming"


@dataclass(frozen=True)
class Job:
    run: str
    kind: Kind
    #: The key of the step that it holds open, or else any name.
    name: str
    #: Users' data is not in here, but in the run's blobs.
    payload: Mapping[str, object] = field(default_factory=dict)
    #: Of the step that it holds open.
    state: StepState | None = None


def pending(run: Record) -> Iterator[Job]:
    for name, summary in run.each(records.OUTBOX).items():
        yield Job(run.head.id, "on_end", name, summary)
    # An older worker may reopen an erased run, for a step that its stub does not know.
    reopened = records.ERASED in run.fields and run.head.state != records.ERASED
    if (reopened or run.get(records.ERASED)) and not run.open:
        yield Job(run.head.id, "erase", records.ERASED, run.get(records.ERASED))
    for step_key in run.step_states:
        if job := holding(run, step_key):
            yield job


def holding(run: Record, step_key: str) -> Job | None:
    """The job that holds a step open, if one does."""
    if not (state := run.step_states.get(step_key)) or not state.busy:
        return None
    attempt = run.latest(step_key)
    if attempt.is_resume:
        return Job(run.head.id, "resume", step_key, run.get(_RESUME), state)
    return Job(run.head.id, attempt.deferred, step_key, {}, state) if attempt.deferred else None


def resume_under_way(run: Record) -> Job | None:
    return holding(run, str(run.get(_RESUME).get("token")))


def fields_of(job: Job) -> dict[str, str | None]:
    """Where its payload is stored."""
    name = {"resume": _RESUME, "erase": records.ERASED}.get(job.kind, records.OUTBOX + job.name)
    return {name: dump(job.payload)}


def scheduled(change: Change, job: Job, due: int) -> Change:
    """A change that also writes the job, to fall due in so many milliseconds.

    An attempt's own jobs go with a claim instead, which can wait in the spool.
    """
    fields = change.fields | fields_of(job)
    if job.state is None:
        return replace(change, fields=fields, due=due)
    fields[records.attempt_field(job.name, 0)] = _stand_in(job, "running").dump()
    step_states = change.step_states | {job.name: job.state}
    return replace(change, fields=fields, step_states=step_states, lease=due)


def timed(job: Job, due: int) -> Swap:
    """Writes a job with no payload, to fall due in so many milliseconds."""
    return Swap(_MEMO, f"{job.kind} {job.name} {job.run}", "", "{}", due)


def timed_and_due(store: Store, limit: int) -> list[Job]:
    """They fall due again unless they are ``put_off``. Kinds that are not known here are left."""
    found = []
    for memo in store.due_memos(_MEMO, limit, LEASE):
        with suppress(ValueError):
            kind, name, run = memo.split(" ", 2)
            found.append(Job(run, _TIMED[_TIMED.index(kind)], name))
    return found


class NotYet(Exception):
    """A timed job is to be done in so many milliseconds."""


def put_off(job: Job, due: int | None) -> Swap:
    """For a timed job. With ``None`` it is done."""
    return timed(job, due or 0)._replace(old="{}", new="" if due is None else "{}")


def _stand_in(job: Job, state: Literal["running", "succeeded"]) -> AttemptRecord:
    return AttemptRecord(id=job.run, task="failwell.resume", is_resume=True, state=state)


def take(context: AppContext, job: Job) -> Job | None:
    """Makes a job that is due this process's own. ``None`` if somebody else got there first."""
    if job.state is None:
        return job  # Its run's sweep is given to one worker.
    # Any process may resume, and renews its lease as it goes. A worker has its heartbeat.
    resumes = job.kind == "resume"
    owner = context.temporary_owner() if resumes else context.worker.new_owner(job)
    step = (job.run, job.name, job.state.attempt_number)
    lease = LEASE if resumes else context.lease
    # It was handed over on purpose, so what its last owner had sent stands.
    if take_step(context, *step, owner, lease, job.state.owner, fence=False).granted:
        return replace(job, state=job.state._replace(status=records.ENDING, owner=owner))
    return None


@contextmanager
def doing(context: AppContext, job: Job) -> Iterator[None]:
    """A worker's heartbeat keeps its job from falling due again, so it must come back itself."""
    try:
        yield
    except Exception:
        if job.state and job.kind != "resume":
            context.worker.note_asked(Orphan(job.run, job.name, job.state.owner))
        raise


def take_step(
    context: AppContext,
    run: str,
    step_key: str,
    attempt_number: int,
    owner: str,
    lease: int,
    take_from: str,
    fence: bool = True,
) -> Verdict:
    """If no answer comes, the step may be this worker's now, and its upkeep must come back."""
    context.worker.note_asked(taken := Orphan(run, step_key, owner))
    step = (run, step_key, attempt_number)
    verdict = context.store.begin_ending(*step, owner, lease, take_from, fence)
    points.reach("after taking over")
    context.worker.note_answered(taken)
    return verdict


class Lease:
    """That of a job whose owner has no heartbeat."""

    def __init__(self, context: AppContext, job: Job) -> None:
        assert job.state is not None
        self._context, self._step = context, (job.run, job.name, 0, job.state.owner)
        self._renewed = time.monotonic()

    def renew(self) -> bool:
        """False if another process has taken the job."""
        if (time.monotonic() - self._renewed) * 1000 < LEASE / 4:
            return True
        self._renewed = time.monotonic()
        return self._context.store.begin_ending(*self._step, LEASE).granted

    def give_up(self) -> None:
        if journal := self._context.journal:
            journal.ask(lambda store: store.begin_ending(*self._step, 0), probe=True)


def done(context: AppContext, store: Store, job: Job) -> bool:
    """True if the caller must now finish the run. An attempt's own jobs end with its close."""
    if job.state is None:
        store.update(job.run, Change(fields=dict.fromkeys(fields_of(job))))
        return False
    record = _stand_in(job, "succeeded").dump()
    return store.close(Close(job.run, job.name, 0, job.state.owner, record, lease=context.lease))
