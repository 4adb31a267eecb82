"""A member reports to a chord that counts, and may have reported before.

Celery clears a chord's count as it leaves the join, also when a shutdown throws it out. A second
report then completes nothing, so what the join had left undone is done from here.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend

from failwell.adapters.results import results_in
from failwell.adapters.results.base import Member
from failwell.engine.joining import telling
from failwell.engine.step import chords, deferring
from failwell.engine.step.attempt import Attempt

_again = ContextVar("failwell_recounting", default=False)


@contextmanager
def again() -> Iterator[None]:
    """In a dead process's place, which may have got as far as a chord around the step's own."""
    reset = _again.set(True)
    try:
        yield
    finally:
        _again.reset(reset)


def may_have_reported(attempt: Attempt) -> bool:
    own = attempt.outside or attempt.delivery.ticket.resumed or attempt.redelivered
    return bool(own or _again.get()) or _was_given_up(attempt)


def _was_given_up(attempt: Attempt) -> bool:
    """In a pause since it won its ending. Whoever did that reports in its place."""
    return not attempt.outside and attempt.may_have_stood_still and attempt.is_fenced()


def settles(
    attempt: Attempt, backend: Backend, request: Context, state: str, value: object
) -> bool:
    """Inside the chord's ``join_of``. False if the member is to be counted as usual."""
    adapter, group = results_in(backend), request.group
    if not adapter.counts_chords:
        return False
    if _was_given_up(attempt):
        return True
    if _body_waits(attempt, group):
        if state == states.SUCCESS:
            attempt.note(unsent=sorted({*attempt.record.unsent, group}))
        else:
            attempt.note(unsent=[one for one in attempt.record.unsent if one != group])
            _fail(attempt, backend, request, Member(request.id, None, state, value))
        return True
    if adapter.count_is_spent(group) and _nobody_has_failed_it(attempt, group):
        parts = chords.collected(attempt.context, backend, chords.Join(group))[1]
        bad = next((part for part in parts if part.state in states.PROPAGATE_STATES), None)
        if bad and request.id in [part.id for part in parts]:
            # Its first report may have been a stop, which calls no errback.
            own = Member(request.id, None, state, value)
            _fail(attempt, backend, request, own if state == states.FAILURE else bad)
            return True
    if attempt.outside or attempt.verdict:
        adapter.before_recount(request, state, value)
    return False


def _fail(attempt: Attempt, backend: Backend, request: Context, bad: Member) -> None:
    chords.fail(attempt.context, backend, request.chord, bad.result, [bad])


def _body_waits(attempt: Attempt, group: str) -> bool:
    run, names = attempt.delivery.ticket.run, [deferring.call_name(attempt, group)]
    saved = attempt.journal and attempt.journal.ask(lambda store: store.blobs(run, names))
    return bool(saved) or group in attempt.record.unsent


def _nobody_has_failed_it(attempt: Attempt, group: str) -> bool:
    """Since the last resume. False without a journal, and while its header is still being sent."""
    own = attempt.delivery.ticket
    if not (run := attempt.load_run()):
        return False
    if telling.teller(run, group) == own.step_key:
        return True  # Any other step that was in the join has left it to this one.
    if (sender := run.step_states.get(attempt.record.sender_key)) and sender.busy:
        return False
    return not any(
        group in one.errbacks_called and (one.end or math.inf) >= own.resumed
        for one in run.attempts.values()
        if one.step_key != own.step_key
    )
