"""What a chord has heard from a step whose process is gone, which may be all that it has left.

The chord may act on a report at any moment, so the step's ending must agree with it.
"""

from celery import states

from failwell.adapters.results import results_in
from failwell.adapters.results.base import StoredResult
from failwell.core import records
from failwell.core.records import Record
from failwell.core.ticket import digest
from failwell.engine import results
from failwell.engine.containment import Contained
from failwell.engine.step.attempt import Attempt
from failwell.errors import Stopped

#: In place of a state: the chord has joined, so every member had reported a success.
JOINED = "JOINED"


def is_counted(attempt: Attempt) -> bool:
    """Whether it is a member of a chord that joins its members' reports."""
    return bool(attempt.chord_slot) and results_in(attempt.delivery.backend).joins_reports


def shut_out(attempt: Attempt) -> bool:
    """After the fence and before the last look, in case its process has only stood still."""
    # A retry must still be able to report.
    if not is_counted(attempt) or attempt.delivery.retries_if_lost or attempt.record.redo:
        return False
    results_in(attempt.delivery.backend).shut_out(attempt.live_request)
    return True


def report(attempt: Attempt, run: Record | None) -> StoredResult:
    """Only of a member that ``is_counted``. Once the chord has joined, the value is gone."""
    adapter, live = results_in(attempt.delivery.backend), attempt.live_request
    with Contained("read the report of", attempt.name, attempt.id, but_outages=True):
        if is_counted(attempt):
            if (found := adapter.report_of(live)).ready:
                return found
            if adapter.has_joined(live.group) or _has_a_body(run, live.group):
                return StoredResult(JOINED)
    return StoredResult(states.PENDING)


def _has_a_body(run: Record | None, group: str) -> bool:
    join = digest(group)
    attempts = run.attempts.values() if run else ()
    seen = any(one.join == join and not (one.is_publisher or one.ids_reused) for one in attempts)
    return seen or bool(run and records.UNSENT + join in run.blobs)


def stop(attempt: Attempt, sent_on: bool) -> Stopped | None:
    """A stop is reported for the step itself, or for the member that its chain leads to."""
    requests = [attempt.live_request] if attempt.chord_slot else []
    if not sent_on:  # Or that member may have stopped by itself.
        members = (leaf for leaf in attempt.following().leaves if leaf.chord_slot)
        requests += (results.context_for(attempt.context, leaf) for leaf in members)
    for request in requests[:1]:
        backend = results.backend_for(attempt.context, request.task)
        found = results_in(backend).report_of(request)
        if isinstance(found.value, Stopped) and found.stored_since(attempt.record.start):
            return found.value
    return None
