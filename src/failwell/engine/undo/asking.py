"""A roll-back that somebody asks for."""

from failwell.context import AppContext
from failwell.core.records import Record
from failwell.core.report.assemble import assemble
from failwell.engine import finding, finish
from failwell.engine.undo import deciding, rolling
from failwell.engine.undo.deciding import Answers, Refusal
from failwell.store.interface import Change

_WHY_NOT = {
    "running": "it is still running. Wait for it to end, or cancel it first.",
    "rolled_back": "it has been rolled back already.",
}


def choose(context: AppContext, record: Record, answers: Answers) -> Change:
    """It changes nothing."""
    run, state = record.head.id, record.head.state
    if record.is_undoing and state != "rolled_back":
        rest = "Wait for it to end." if state == "running" else "Resume it to go on with that."
        raise Refusal(run, f"its roll-back has begun already. {rest}")
    if state not in deciding.ENDINGS or record.open:
        otherwise = f"it has ended as {state}, and not as failed, stopped or cancelled."
        raise Refusal(run, _WHY_NOT.get(state, otherwise))
    return deciding.decide(context, context.store, record, assemble(record), answers)


def roll_back(context: AppContext, reference: object, answers: Answers) -> None:
    store, record = context.store, finding.require(context, reference)
    job = rolling.open_wave(context, store, record, choose(context, record, answers))
    if job is None:
        raise Refusal(record.head.id, "somebody else has just changed it. Look at it again.")
    if rolling.send_wave(context, store, job):
        finish.finish(context, store, job.run)
