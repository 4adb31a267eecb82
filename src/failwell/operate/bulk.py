"""An action, and what it does to one run. ``batch`` takes it through many."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from failwell.adapters import outages
from failwell.context import AppContext, logger
from failwell.core.records import ERASED, Record
from failwell.core.report import audit
from failwell.core.report.stall import stalls_in
from failwell.engine import cancel, jobs
from failwell.engine.resume import resending, resuming
from failwell.engine.resume.choice import Options, choose
from failwell.engine.stalls import judging
from failwell.engine.undo import asking
from failwell.engine.undo.deciding import Answers
from failwell.errors import CannotResume, FailwellError, JournalUnavailable
from failwell.operate import dismiss
from failwell.settings import duration
from failwell.store.interface import CAUSE

Verb = Literal["resume", "cancel", "dismiss", "restore", "roll back"]
PAST = {
    "resume": "resumed",
    "cancel": "cancelled",
    "dismiss": "dismissed",
    "restore": "restored",
    "roll back": "rolled back",
}
#: After these a run goes on, so their outcome comes later.
GOES_ON = ("resume", "cancel", "roll back")


@dataclass(frozen=True)
class Action:
    verb: Verb
    options: Options = field(default_factory=Options)
    answers: Answers = field(default_factory=Answers)
    terminate: bool = False
    #: Cancel an id that the journal does not know, for when a worker meets it.
    unseen: bool = False
    #: Leave out any run that no longer has this cause when its turn comes.
    cause: str | None = None
    dry_run: bool = False
    #: Runs a second, at most.
    rate: float | None = None
    #: Who is signed in. The runs' history otherwise names the system's user.
    by: str = ""
    #: With one, it is done to a run once, however often it is asked for.
    id: str = ""
    #: Of a restore: the id of the dismissal that it takes back, if only that one.
    undoes: str = ""
    #: Of many runs: the rest do not wait to see how the first ones fare.
    keep_going: bool = False


class Receipt(NamedTuple):
    """What came of an action on one run."""

    id: str
    #: A skipped run needed nothing; a refused one needs attention. An unconfirmed cancel is of
    #: an id that the journal does not know.
    result: Literal["done", "skipped", "refused", "unconfirmed"]
    reason: str = ""


def rate(typed: str) -> float:
    """Runs a second, from ``20``, ``20/s`` or ``500/m``. Raises ``ValueError``."""
    count, _, unit = typed.replace(" ", "").partition("/")
    try:
        found = float(count) / duration(unit if unit[:1].isdigit() else f"1{unit}")
    except (ValueError, ZeroDivisionError):
        found = 0
    if not 0 < found < math.inf:
        raise ValueError(f"{typed!r} is not a rate. Use a number above 0, such as 20/s or 500/m.")
    return found


def is_outage(error: BaseException) -> bool:
    return isinstance(error, JournalUnavailable) or outages.is_outage(error)


def apply(context: AppContext, action: Action, run: str) -> Receipt:
    """Raises only for an outage."""
    receipt = _apply(context, action, run)
    # A second click may have lost a race with the first.
    if receipt.result == "refused" and action.id and _is_done(action, context.store.load(run)):
        return Receipt(run, "done")
    return receipt


def _is_done(action: Action, record: Record | None) -> bool:
    return bool(action.id and record and action.id in audit.action_ids(record))


def _apply(context: AppContext, action: Action, run: str) -> Receipt:
    try:
        record = context.store.load(run)
        if _is_done(action, record):
            return Receipt(run, "done")
        if record and action.verb == "resume" and judging.without_workers(context, record):
            record = context.store.load(run)
        if record is None and action.unseen:
            return _unconfirmed(run) if action.dry_run else _cancel(context, action, run)
        if record is None:
            return Receipt(run, "skipped", f"Run {run} has been pruned from the journal.")
        if needless := _why_needless(action, record):
            return Receipt(run, "skipped", f"Run {run} {needless}.")
        with audit.acting_as(action.by, action.id):
            return _act(context, action, record)
    except Exception as error:
        if is_outage(error):
            raise
        if isinstance(error, FailwellError):
            return Receipt(run, "refused", str(error))
        logger.debug("Could not %s run %s", action.verb, run, exc_info=True)
        problem = f"{type(error).__name__}: {error}"
        return Receipt(run, "refused", f"Run {run} cannot be {PAST[action.verb]}: {problem}")


def _why_needless(action: Action, record: Record) -> str | None:
    if (state := record.head.state) == ERASED:
        return "has been erased"
    if action.verb == "cancel" and state != "running":
        return f"has already ended as {state}"
    if state == "succeeded":
        return f"has succeeded, so there is nothing to {action.verb}"
    if state == "rolled_back":
        return "has been rolled back"
    if (
        state == "running"
        and record.is_undoing
        and not (action.verb == "resume" or stalls_in(record))
    ):
        return "is being rolled back"
    if action.verb == "restore":
        if state == "running" or "dismissed" not in record.fields:
            return "is not dismissed"
        since = action.undoes and audit.action_ids(record)[-1:] != [action.undoes]
        return "has been acted on since, and stays dismissed" if since else None
    if action.cause and CAUSE + action.cause not in record.tags:
        return "has been dismissed" if "dismissed" in record.fields else "no longer has this cause"
    if state == "running" and action.verb != "cancel":
        # Whoever was resuming it may have been killed, and another resume completes that.
        if action.verb != "resume" or not (jobs.resume_under_way(record) or stalls_in(record)):
            return "is still running. Wait for it to end, or cancel it first"
    if action.verb == "dismiss" and "dismissed" in record.fields:
        return "has already been dismissed"
    return None


def _act(context: AppContext, action: Action, record: Record) -> Receipt:
    run, options, changes = record.head.id, replace(action.options, cause=action.cause), None
    if action.verb == "resume" and record.head.state != "running":
        if action.dry_run or options.arguments:
            changes = choose(context, record, options).actions.get("correct")
    elif action.verb == "resume" and action.dry_run and stalls_in(record):
        resending.choose(context, record, options)
    elif action.verb == "roll back" and action.dry_run:
        asking.choose(context, record, action.answers)
    if action.dry_run:
        pass
    elif action.verb == "resume":
        resuming.resume(context, run, options)
    elif action.verb == "roll back":
        asking.roll_back(context, run, action.answers)
    elif action.verb == "dismiss":
        dismiss.dismiss(context, record)
    elif action.verb == "restore":
        dismiss.restore(context, record)
    else:
        return _cancel(context, action, run)
    return Receipt(run, "done", f"It changes {changes}." if changes else "")


def _cancel(context: AppContext, action: Action, run: str) -> Receipt:
    cancelled = cancel.cancel(context, run, action.terminate)
    if cancelled is None:
        return _unconfirmed(run)
    return (
        Receipt(run, "done") if cancelled else Receipt(run, "skipped", f"Run {run} has just ended.")
    )


def _unconfirmed(run: str) -> Receipt:
    why = "Its run is cancelled when a worker meets it. If the id is mistyped, nothing is."
    return Receipt(run, "unconfirmed", f"Unconfirmed: the journal has no run {run}. {why}")


def way_on(context: AppContext, record: Record) -> Options | str:
    """The fewest options with which a run can be resumed, or why it cannot be."""
    for expired, lost in ((False, False), (False, True), (True, False), (True, True)):
        options = Options(rerun_lost=lost, rerun_expired=expired)
        try:
            (resending.choose if stalls_in(record) else choose)(context, record, options)
        except CannotResume as error:
            refusal = str(error)
        except Exception as error:
            if is_outage(error):
                raise
            return f"Run {record.head.id} cannot be resumed: part of its record is damaged."
        else:
            return options
    return refusal
