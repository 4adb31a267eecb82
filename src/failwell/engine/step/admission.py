"""Whether a step may start."""

import time
from dataclasses import replace

from celery.exceptions import WorkerLostError

from failwell.adapters import sentry
from failwell.adapters.results import results_in
from failwell.context import logger
from failwell.core import marks, outcome, records
from failwell.core import ticket as tickets
from failwell.core.causes import Error
from failwell.core.outcome import Ending, Outcome, Skipped
from failwell.core.redaction.redact import one_line
from failwell.core.states import WENT_WRONG
from failwell.core.ticket import Ticket, digest
from failwell.engine import saving
from failwell.engine.containment import Contained
from failwell.engine.step.attempt import Attempt
from failwell.errors import FailwellError
from failwell.retention import tombstones
from failwell.settings import BEATS_PER_LEASE
from failwell.store.interface import Store


def refusal(attempt: Attempt) -> Outcome | None:
    """For a step whose claim was granted. A fault of our own does not keep it from running."""
    delivery = attempt.delivery
    with Contained("check the start of", attempt.name, attempt.id):
        unstarted: Outcome | None
        if attempt.run_cancelled and not delivery.is_poll:
            unstarted = outcome.run_cancelled()
        elif crashes := _too_many_crashes(attempt):
            attempt.note(crashed_out=True)
            return crashed_out(attempt, crashes)
        elif delivery.is_poll and _header_never_sent(attempt):
            why = "The chord's header was not sent in full; the run's report says why."
            return outcome.failed(RuntimeError(why))
        elif allowed := _allowed_before(attempt):
            return allowed
        elif scope := _scope_to_skip(attempt):
            unstarted = Skipped(scope)
        elif missing := saving.missing_arguments(delivery.request):
            unstarted = outcome.failed(missing)
        else:
            return None
        attempt.note(start=0)
        return unstarted
    return None


def crashed_out(attempt: Attempt, crashes: int) -> Ending:
    text = f"Its process died {crashes} times, so it is not run again (failwell_max_crashes)."
    error = WorkerLostError(text)
    names = map(one_line, (attempt.name, attempt.id, text))
    logger.error("Task %s[%s] is lost. %s", *names, exc_info=(type(error), error, None))
    sentry.capture(error)
    return outcome.lost(error)


def _too_many_crashes(attempt: Attempt) -> int:
    """A delivery that never ended is no crash while its worker lives: it may only be slow."""
    context, journal, deaths = attempt.context, attempt.journal, attempt.deaths
    if journal is None or len(deaths) < context.settings.max_crashes:
        return 0
    before = journal.ask(lambda store: store.workers()) or {}
    alive = {context.worker.id}
    unsure = (set(deaths) & before.keys()) - alive
    # A worker that died a moment ago still has its lease, but its beat has stopped.
    deadline = time.monotonic() + 2.5 * context.settings.lease / BEATS_PER_LEASE
    while unsure and time.monotonic() < deadline:
        time.sleep(0.1)
        after = journal.ask(lambda store: store.workers())
        alive |= {one for one in unsure if not after or after.get(one, before[one]) != before[one]}
        unsure -= alive
    crashes = sum(worker not in alive for worker in deaths)
    return crashes if crashes >= context.settings.max_crashes else 0


def _allowed_before(attempt: Attempt) -> Ending | None:
    """An earlier delivery may have sent its default on, so this one must not succeed after all."""
    run = attempt.load_run() if attempt.deaths and attempt.delivery.scopes else None
    if not (note := run and run.get(records.ALLOWED + attempt.delivery.ticket.key)):
        return None
    attempt.note(notes=["It was delivered again after that, and was not run again."])
    error = Error.load(note["error"])
    ending = outcome.failed(FailwellError(str(error)))
    return replace(ending, step_state=note.get("state", "failed"), description=error)


def _scope_to_skip(attempt: Attempt) -> marks.Scope | None:
    ticket, scopes = attempt.delivery.ticket, attempt.delivery.scopes
    if not scopes:
        return None
    tripped = {ticket.skip}
    if ticket.join and not all(scope.first for scope in scopes) and (run := attempt.load_run()):
        tripped |= run.each_name(f"{records.TRIPPED}{ticket.join}:")
    return marks.scope_to_skip(scopes, tripped)


def _header_never_sent(attempt: Attempt) -> bool:
    """Asked at ever longer intervals, since a healthy chord may poll for hours."""
    polls = attempt.delivery.request.get("retries") or 0
    if polls < 2 or polls & (polls - 1):
        return False
    run = attempt.load_run()
    return bool(run and records.PARTLY_SENT in run.fields)


def join_stands(attempt: Attempt) -> bool:
    """For a refused body of a chord. Celery joins only once, so no other body may come.

    A member that was given up can win the join: just before the fence, and then it is about to be
    found to have succeeded; or in an outage, and its step may have been resumed.
    """
    sender = attempt.delivery.ticket.sender
    step_key, number, *_ = (*sender.split(":"), "")
    run = attempt.load_run()
    if not run or run.head.state != "running" or run.cancelled or run.is_undoing:
        return False
    if not (state := run.step_states.get(step_key)):
        return False
    own = run.step_states.get(attempt.delivery.ticket.step_key)
    if own and (own.busy or own.status == records.CLOSED):
        return False  # It is a duplicate, and a second claim that got no answer would run it.
    member = run.latest(step_key)
    counted = member.chord and results_in(attempt.context.app.backend).joins_reports
    resumed = run.is_fenced(sender) and state.attempt_number > int(number)
    return bool(resumed or (counted and member.state not in WENT_WRONG))


def ticket_of_copy(attempt: Attempt) -> Ticket | None:
    """For a refused claim of a message that an exchange may have put on several queues.

    Each queue's copy must run, once, so all but the first start a run of their own.
    """
    ticket, queue = attempt.delivery.ticket, attempt.delivery.queue
    assert attempt.journal is not None
    if attempt.journal.ask(lambda store: _is_a_copy(store, attempt)) is False:
        return None
    seed = (ticket.run, ticket.key, queue)
    private = (flag for flag in (tickets.OWN_REPR, tickets.UNSAVED) if flag in ticket.flags)
    flags = tickets.PLAN + "".join(private)
    return Ticket(tickets.run_id(*seed), digest(*seed), 0, ticket.nonce, "", flags, ticket.run)


def _is_a_copy(store: Store, attempt: Attempt) -> bool:
    ticket, queue = attempt.delivery.ticket, attempt.delivery.queue
    run = store.load(ticket.run)
    if run and (run.cancelled or run.is_fenced(ticket.sender)):
        return False
    if run is None or ticket.step_key not in run.step_states:
        return tombstones.is_another_queues_copy(store, ticket, queue, attempt.redelivered)
    first = run.attempt(ticket.step_key, ticket.attempt_number)
    # An older worker does not say which queue its copy came from.
    return bool(first.start) and (first.queue or (queue if attempt.redelivered else "")) != queue
