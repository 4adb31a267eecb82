"""Hands a step to the reaper, because the result backend or the broker is away.

The step's token goes to a holder that has no heartbeat, with what is left to do. When that one's
short lease runs out, any worker tries again (``reap.py``).
"""

from dataclasses import replace
from typing import Any, Literal

from kombu.exceptions import EncodeError

from failwell.context import logger
from failwell.core import records
from failwell.core.exceptions import flatten
from failwell.core.message import pack_value
from failwell.core.outcome import Ending, is_outage
from failwell.core.redaction.redact import one_line
from failwell.engine import saving
from failwell.engine.sending import now
from failwell.engine.step.attempt import Attempt
from failwell.store.guard import send

#: What is left to pass on.
Left = Literal["ending", "value", "retry"]

#: In milliseconds: when to try again.
LATER = 2000
LATEST = 60_000
#: A broker that takes no message for this long fails the step, since it may be refusing it.
BROKER_PATIENCE = 300_000
#: Nothing waits for longer, since what looks like an outage may be a refusal that never ends.
PATIENCE = 86_400_000


def put_off_ending(attempt: Attempt, ending: Ending) -> bool:
    """False if there is no journal to hand it to, or it has waited for long enough."""
    if attempt.context.journal is None or _waited(attempt) > PATIENCE:
        return False
    error = flatten(ending.error, attempt.redactor, attempt.backend.plain_exception)
    saved = vars(ending) | {"error": error, "raised": None}
    kept = saving.ending_to_keep(attempt.redactor, saved)
    attempt.blobs[records.DEFERRED + attempt.ticket.step_key] = kept
    _hand_over(attempt, "ending")
    return True


def put_off_success(attempt: Attempt) -> bool:
    """False if the step must fail instead."""
    patience = PATIENCE if attempt.storing else BROKER_PATIENCE
    if attempt.context.journal is None or _waited(attempt) > patience:
        return False
    attempt.keep_value()
    if records.VALUE + attempt.ticket.step_key not in attempt.blobs:
        return False
    _hand_over(attempt, "value")
    return True


def keep_retry(attempt: Attempt, error: Exception, call: list[Any]) -> bool:
    """Takes on a retry that could not be sent. False if the step must fail instead."""
    if attempt.journal is None or not is_outage(error) or _waited(attempt) > BROKER_PATIENCE:
        return False
    try:
        packed = pack_value(call, attempt.message.serializer)
    except EncodeError:
        return False
    outgoing = dict(zip(("args", "kwargs", "options"), call, strict=True), task=attempt.name)
    if saving.why_not_to_keep(attempt.context, outgoing, len(packed)):
        return False
    attempt.unsent_retry = packed
    attempt.retried = True
    return True


def put_off_retry(attempt: Attempt) -> None:
    attempt.blobs[records.DEFERRED + attempt.ticket.step_key] = attempt.unsent_retry
    _hand_over(attempt, "retry")


def _waited(attempt: Attempt) -> int:
    return now() - int(attempt.row.setdefault("put_off", now()))


def _hand_over(attempt: Attempt, left: Left) -> None:
    journal, row = attempt.context.journal, attempt.row
    assert journal is not None
    lease = min(max(LATER, _waited(attempt) // 4), LATEST)
    attempt.tally.wind_up()
    if loops := attempt.tally.as_row():
        row["loops"] = loops
    row |= {"unsettled": left, "children": [attempt.children, attempt.child_ids]}
    if attempt.storing:
        row["dispatched"], attempt.finish_by = True, records.SWEEP
    owner, attempt.owner = attempt.owner, attempt.context.temporary_owner()
    claim = attempt.build_claim()
    claim.blobs |= attempt.blobs
    # From that holder alone, since a replay may repeat this when a reaper has the step.
    claim.take_from, claim.redeliverable, claim.sender, claim.lease = owner, False, "", lease
    claims = [claim]
    if attempt.unconfirmed_from:
        claims.append(replace(claim, take_from=attempt.unconfirmed_from))
    if journal.ask(lambda store: send(store, claims)) is None:
        journal.keep(claims)
    attempt.over = True
    logger.warning(
        "Task %s[%s] has ended, but the result backend or the broker is away. A worker will pass "
        "that on when it is back.",
        one_line(attempt.name),
        one_line(attempt.id),
    )
