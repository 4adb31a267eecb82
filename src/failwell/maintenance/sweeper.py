"""Looks after the runs that have gone quiet, and mends what an outage or a crash left behind."""

from typing import Protocol

from celery import states

from failwell.context import AppContext, logger
from failwell.core import causes, records
from failwell.core.attempts import AttemptRecord, AttemptState, changed
from failwell.core.message import moment
from failwell.core.records import RETURNABLE, Head, Record, StepState
from failwell.core.redaction.redact import Redactor
from failwell.core.report import phrases
from failwell.core.report.assemble import assemble
from failwell.core.step import Guess
from failwell.core.ticket import digest
from failwell.engine import finish, jobs, results
from failwell.engine.partial import carried
from failwell.engine.stalls import halting
from failwell.errors import FailwellError, Stopped
from failwell.maintenance import expiry, job_runner
from failwell.store.interface import Change, Store

#: How many of a run's steps one sweep looks up in the result backend.
LOOKUPS = 200
#: In milliseconds.
SETTLING = 400
LONGEST_PAUSE = 3_600_000
#: In leases: the same while a step runs, since its owner may have dropped out of the index.
LONGEST_BUSY_PAUSE = 4

#: Owns the steps that are closed by a guess.
GUESSER = "sweep"
_GAP = "The journal missed a step; what it shows of that step comes from the result backend."


class StallWatch(Protocol):
    def wants(self, head: Head) -> bool: ...

    def judge(self, run: Record) -> int | None: ...


def sweep(
    context: AppContext, store: Store, head: Head, trusted: bool, watch: StallWatch | None = None
) -> Record | None:
    """Returns the run if it is quiet, and its record can be gone by.

    ``trusted`` is false while writes that an outage held up may still be on their way.
    """
    busy = head.state == "running" and 0 <= store.now() - head.updated < SETTLING
    if busy and not (watch and trusted and watch.wants(head)):
        # Not worth reading: a wide run is long.
        store.update(head.id, Change(due=2 * SETTLING))
        return None
    record = store.load(head.id)
    if record is None:
        store.drop(head.id)
        return None
    if not _is_running_on(context, store, record):
        return None
    silence = record.now - record.head.updated
    if finish.finish(context, store, head.id, record):
        return None
    if record.cancelled and not busy:
        halting.carry_on(context, record)
    pause = (
        min(max(silence // 2, context.lease // 3), LONGEST_PAUSE) if trusted else context.lease // 3
    )
    # Until a resume has cleared the old results, they say nothing about its steps.
    trusted = trusted and not jobs.resume_under_way(record)
    quiet = record.silence() if trusted and silence >= 0 else 0
    # A step that runs for long must not hold up the search for the others' results.
    if trusted and max(quiet, silence) >= context.lease:
        if _look_for_results(context, store, record):
            pause, watch = 500, None
            # Now, since they expire with the results, and the run may go on for longer.
            carried.gather(context, store, record, (one.id for one in record.attempts.values()))
        elif quiet > context.settings.keep_silent_for * 1000 and not record.cancelled:
            _fail_as_silent(context, record)
            return None
    if trusted:
        pause = min(pause, (watch and watch.judge(record)) or pause)
        pause = min([pause, *(wait for wait in expiry.waits(context, record).values() if wait > 0)])
    if any(state.busy for state in record.step_states.values()):
        pause = min(pause, LONGEST_BUSY_PAUSE * context.lease)
    if record.cancelled:
        pause = min(pause, context.lease // 3)  # A step that is running may yet send another.
    pause = pause if record.open else min(pause, max(silence, 500))
    _sweep_again(store, record, pause)
    return record if trusted else None


def _sweep_again(store: Store, record: Record, pause: int) -> None:
    """The pause is for the run as it was read. Its last step may have closed since."""
    updated = store.update(record.head.id, Change(due=pause, if_running=True))
    if updated and updated.version != record.version and pause > 2 * SETTLING:
        store.update(record.head.id, Change(due=2 * SETTLING, if_running=True))


def _is_running_on(context: AppContext, store: Store, record: Record) -> bool:
    """Does the run's jobs, and sweeps no more one that has ended and has none."""
    run, due = record.head.id, [job for job in jobs.pending(record) if job.state is None]
    for job in due:
        job_runner.run(context, job)
    if record.head.state != "running" and not due:
        store.update(run, Change(due=-1))
        # A resume may have come in between, and needs its sweeps.
        if (latest := store.load(run)) and latest.head.state == "running":
            store.update(run, Change(due=context.lease))
    return record.head.state == "running" and all(job.kind != "erase" for job in due)


def _fail_as_silent(context: AppContext, record: Record) -> None:
    # The result backend may have been slow, and the run have woken meanwhile.
    latest, limit = context.store.load(record.head.id), context.settings.keep_silent_for
    if not latest or latest.cancelled or latest.silence() <= limit * 1000:
        return
    span = phrases.span(limit)
    text = f"Nothing happened in the run for {span} (failwell_keep_silent_for)."
    logger.error("Run %s has failed. %s", record.head.id, text)
    halting.halt(context, latest, FailwellError(text))


def close_by_guess(
    context: AppContext, run: Record, guess: AttemptRecord, seen: StepState | None = None
) -> None:
    """A wrong guess keeps no message from running, and the step's own close still counts.

    It is void unless the step is still as ``seen``, which by default is as in ``run``.
    """
    seen = seen or run.step_states[guess.step_key]
    step = (run.head.id, guess.step_key, guess.attempt_number, GUESSER, guess.dump())
    # Even a success may turn out to have failed items, whose redo needs the message.
    context.store.close(
        Guess(*step, finish_by=records.SWEEP, status=RETURNABLE, keep_message=True, seen=seen)
    )


def _look_for_results(context: AppContext, store: Store, record: Record) -> bool:
    """Closes the steps that ended unrecorded: in an outage, or on a worker without failwell."""
    found = False
    for state, attempt in record.open_attempts()[:LOOKUPS]:
        if attempt.id and attempt.task and not (state.busy or attempt.redo):
            ended = _from_backend(context, attempt, record.head.created)
            if ended and not _is_coming_back(context, record, attempt, ended):
                close_by_guess(context, record, ended)
                found = True
    if record.open:
        return found
    pending = [step for step in assemble(record).run.steps if step.state == "pending"]
    guessed: dict[str, str | None] = {}
    for step in pending[:LOOKUPS]:
        unseen = AttemptRecord(id=step.id, task=step.task)
        if ended := _from_backend(context, unseen, record.head.created):
            guessed[records.GUESSED + digest(step.id)] = ended.dump()
            if ended.state != "succeeded":
                break  # Celery stores the same failure for the steps that it skipped.
    return bool(guessed and store.update(record.head.id, Change(fields=guessed)))


def _is_coming_back(
    context: AppContext, record: Record, attempt: AttemptRecord, ended: AttemptRecord
) -> bool:
    """A process that died as it failed may have called no errback. The next delivery will."""
    if attempt.state != "requeued" or ended.state != "failed":
        return False
    if "message_gone" in record.get(records.STALLED).get("steps", {}).get(attempt.step_key, ()):
        return False
    stored = moment(results.read(context, attempt.task, attempt.id).date_done)
    return stored is not None and int(stored * 1000) <= attempt.end


def _from_backend(context: AppContext, attempt: AttemptRecord, since: int) -> AttemptRecord | None:
    stored = results.read(context, attempt.task, attempt.id)
    if not stored.stored_since(since):
        return None
    if stored.succeeded:
        return changed(attempt, state="succeeded", gap=_GAP)
    ended = stored.value
    state: AttemptState = "failed"
    # A cancel also stores REVOKED for a step whose message is still to come.
    if stored.state == states.REVOKED and attempt.start:
        state = "stopped" if isinstance(ended, Stopped) else "cancelled"
    elif stored.state != states.FAILURE or not isinstance(ended, BaseException):
        return None
    # Without the step's arguments, its secrets could not be kept out of the message.
    error = causes.describe(ended, "", Redactor(), message="see the result backend")
    return changed(attempt, state=state, gap=_GAP, error=error)
