"""Stores a step's result and records its success, in one round trip where the backend can."""

from collections.abc import Callable
from functools import partial

from celery.app.task import Context
from celery.backends.base import Backend

from failwell.adapters.results import results_in
from failwell.core.outcome import Succeeded
from failwell.engine.containment import Contained
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.engine.step.outbox import Phase


def store_and_conclude(
    attempt: Attempt,
    backend: Backend,
    value: object,
    request: Context,
    mark: Callable[[bool], None],
) -> None:
    """``mark`` is Celery's own ``mark_as_done``, which is told whether to store the result."""
    if _is_first_result(attempt):
        results, live = results_in(backend), attempt.live_request
        if not request.chord:
            if attempt.verdict and _shares_journal(attempt, backend):
                write = results.write_with_close(attempt.id, value, live)
                if write and conclude(attempt, Succeeded(write)):
                    return
        elif request.group and (counting := results.write_with_count(attempt.id, value, live)):
            with counting:
                conclude_after(attempt, partial(mark, False))
            return
    conclude_after(attempt, partial(mark, True))


def conclude_after(attempt: Attempt, mark: Callable[[], None]) -> None:
    attempt.outbox.note_dispatched()
    mark()
    if attempt.outbox.phase is Phase.ONWARD:
        with Contained("record the success of", attempt.name, attempt.id):
            conclude(attempt, Succeeded())


def _is_first_result(attempt: Attempt) -> bool:
    """Whether nothing is likely to be stored under its id yet."""
    return attempt.outbox.phase is Phase.ONWARD and not (
        attempt.record.attempt_number
        or getattr(attempt.delivery.task, "track_started", False)
        or attempt.live_request.ignore_result
    )


def _shares_journal(attempt: Attempt, backend: Backend) -> bool:
    return attempt.context.settings.backend is None and attempt.context.app.backend is backend
