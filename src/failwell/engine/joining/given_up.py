"""The members of a polled chord whose stored success does not count.

A process that was given up or terminated may still store its result, over the ending that was
stored for it. A poll reads only results, so it must ask the journal. It asks after it has read
them, and whoever gives a step up reads its result after the fence: so one of them sees the other.
"""

import time
from collections.abc import Collection

from celery import states
from celery.exceptions import TaskRevokedError, WorkerLostError

from failwell.adapters.results.base import Member
from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.records import Record
from failwell.core.states import WENT_WRONG
from failwell.engine.step.attempt import Attempt
from failwell.errors import FailwellError


def among(poll: Attempt, succeeded: Collection[str]) -> list[Member]:
    """Those of these members that have been ended from outside, each with that ending."""
    deadline = time.monotonic() + poll.context.settings.lease
    while True:
        run = poll.load_run()
        fenced = _fenced(run, succeeded) if run else []
        # Whoever has just taken one over may yet find its result, and call it a success.
        undecided = [one for one in fenced if one.state == "running" and not one.deferred]
        if not undecided or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    ended = [one for one in fenced if one.state in WENT_WRONG or one.deferred == "ending"]
    return [_member(one) for one in (*ended, *undecided) if not one.allowed]


def is_half_sent(poll: Attempt) -> bool:
    """Whether the step that sent the poll's chord has failed. The errback is then that step's."""
    sender, deadline = poll.live_request.parent_id, time.monotonic() + poll.context.settings.lease
    while sender and (run := poll.load_run()):
        own = [one for one in map(run.latest, run.step_states) if one.id == sender]
        # It closes only after it has stored its ending for the members.
        if all(one.state != "running" for one in own) or time.monotonic() > deadline:
            return any(one.state in ("failed", "lost") and not one.allowed for one in own)
        time.sleep(0.1)
    return False


def _fenced(run: Record, ids: Collection[str]) -> list[AttemptRecord]:
    if not (fences := run.each_name(records.FENCE)):
        return []
    attempts = sorted(map(run.latest, run.step_states), key=lambda one: one.start)
    latest = {one.id: one for one in attempts if one.id in ids}.values()
    return [one for one in latest if f"{one.step_key}:{one.attempt_number}" in fences]


def _member(attempt: AttemptRecord) -> Member:
    if attempt.state == "cancelled":
        return Member(attempt.id, None, states.REVOKED, TaskRevokedError("terminated"))
    kind = FailwellError if attempt.state == "failed" else WorkerLostError
    why = attempt.error.message if attempt.error else "It had been given up."
    return Member(attempt.id, None, states.FAILURE, kind(why))
