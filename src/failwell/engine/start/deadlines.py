"""Ends a run at its deadline: by its job, or by a step that is about to start after it.

One write halts the run and takes its running steps from their workers, so that none of them can
succeed after the errback. They finish all the same (``overruns.py``).
"""

import time
from dataclasses import replace

from failwell import points
from failwell.adapters import compat
from failwell.context import AppContext, logger
from failwell.core import outcome, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord
from failwell.core.outcome import Ending
from failwell.core.records import Record
from failwell.core.report.assemble import assemble, flat
from failwell.engine import finish, jobs, results
from failwell.engine.containment import Contained
from failwell.engine.jobs import Job
from failwell.engine.sending import now
from failwell.engine.stalls import halting, halts
from failwell.engine.step import orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.errors import DeadlineExceeded

#: In milliseconds. A step that starts this close to the deadline may be taken while it runs, so
#: it must ask before it passes anything on, however quick it is.
_NEAR = 2000
#: In milliseconds: when to look again at a run that is about to move.
_SOON = 200
#: In seconds: how long a job tries to get its write in between those of a busy run.
_PATIENCE = 1.0
_TEXT = "The run has passed its deadline."


def _left(run: Record) -> int:
    """In milliseconds, on the journal's clock."""
    started = run.get(records.STARTED)
    return int((started.get("since") or run.head.created) + started.get("within", 0) - run.now)


def keep(context: AppContext, run: Record, job: Job) -> None:
    """The job. One from before a resume finds a later deadline."""
    if run.head.state == "running" and run.get(records.STARTED).get("within"):
        if (wait := _left(run)) > 0 or not end(context, run):
            raise jobs.NotYet(max(wait, _SOON))


def refusal(attempt: Attempt) -> Ending | None:
    """For a step of a run with a deadline, which its ticket gives on another process's clock."""
    context, ticket = attempt.context, attempt.delivery.ticket
    left = tickets.deadline_in(ticket.flags) - now()
    if left > _NEAR or attempt.delivery.is_poll:
        return None
    attempt.doubt()
    if left > 0 or attempt.run_cancelled:
        return None
    with Contained("check the deadline of", attempt.name, attempt.id):
        run = attempt.load_run()
        # Where the journal cannot say, the ticket counts, and only this step ends.
        if run and records.STARTED in run.fields:
            if _left(run) > 0:
                return None
            end(context, run, but=ticket.step_key)
    attempt.note(start=0)
    return replace(outcome.failed(DeadlineExceeded(_TEXT)), allowable=False)


def end(context: AppContext, seen: Record, but: str = "") -> bool:
    """False if it is too early to tell. ``but`` is a step that the caller ends by itself."""
    halting.require_keys(context, seen)
    store, until = context.store, time.monotonic() + _PATIENCE
    run: Record | None = seen
    while run and run.head.state == "running" and not (run.cancelled or run.is_undoing):
        if not run.open and finish.finish(context, store, run.head.id, run):
            break
        if not but and (time.monotonic() > until or _may_yet_succeed(context, run)):
            return False
        running = [one for one in _running(run) if one.step_key != but]
        if _halt(context, run, running):
            _carry_out(context, run.head.id, running)
            break
        run = store.load(run.head.id)
    return True


def _running(run: Record) -> list[AttemptRecord]:
    held = (step for state, step in run.open_attempts() if state.status == records.HELD)
    return [step for step in held if not (step.is_machinery or step.deferred)]


def _may_yet_succeed(context: AppContext, run: Record) -> bool:
    """Its steps have finished and are passing that on, or the journal has missed its success."""
    assembly = assemble(run)
    steps = [(state, step) for state, step in run.open_attempts() if not step.is_machinery]
    ending = [state.status == records.ENDING or step.deferred for state, step in steps]
    if ending and all(ending):
        # Even with more to come, since a step that has failed is calling its own errbacks.
        return -_left(run) < _NEAR or "pending" not in assembly.run.counts
    if any(step.redo for _, step in steps):
        return False  # The results are those of the first time.
    finals = [step for step in flat(assembly.finals()) if step.state != "succeeded"]
    stored = (results.read(context, step.task, step.id) for step in finals)
    return bool(finals) and all(
        one.succeeded and one.stored_since(run.head.created) for one in stored
    )


def _halt(context: AppContext, run: Record, running: list[AttemptRecord]) -> bool:
    change = replace(halting.decision(context, run, DeadlineExceeded(_TEXT)), lease=context.lease)
    owner = context.temporary_owner()
    for step in running:
        state = run.step_states[step.step_key]
        change.step_states[step.step_key] = state._replace(status=records.ENDING, owner=owner)
        attempt = f"{step.step_key}:{state.attempt_number}"
        change.fields.update({records.FENCE + attempt: owner, records.OVERRUN + attempt: "{}"})
    return context.store.update(run.head.id, change, run.version) is not None


def _carry_out(context: AppContext, run_id: str, running: list[AttemptRecord]) -> None:
    points.reach("after halting")
    logger.error("Run %s has passed its deadline, and fails.", run_id)
    if (run := context.store.load(run_id)) is None:
        return
    ending = halts.ending_of(context, run_id)
    # First, so that get() does not wait for the errbacks.
    for step in running:
        results.store_by_id(context, step.id, step.task, ending.celery_state, ending.error)
    halting.carry_out(context, run, from_the_start=True)
    with compat.as_current(context.app):
        for step in running:
            attempt = orphans.revive(context, run, step.step_key)
            attempt.hold_as(attempt.owner)
            attempt.note(notes=["It was running at the deadline, and was left to finish."])
            conclude(attempt, ending)
    if running and (run := context.store.load(run_id)) and run.head.state == "running":
        halting.carry_on(context, run)
