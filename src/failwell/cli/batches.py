"""Drives an action on many runs from the command line, and waits to say what came of it."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from failwell.cli import shell
from failwell.cli.output import Output
from failwell.cli.shell import Problem, command_line, reworded
from failwell.context import AppContext
from failwell.core.records import Head
from failwell.core.redaction.redact import one_line
from failwell.core.report import audit, phrases
from failwell.core.ticket import fresh
from failwell.errors import JournalUnavailable
from failwell.operate import browse
from failwell.operate.batch import driving, record, steering, words
from failwell.operate.batch.record import DONE, FAILED, LEFT, REFUSED, RUNNING, Batch
from failwell.operate.browse import Cause
from failwell.operate.bulk import Action, Receipt

#: A whole cause often refuses for one reason, which a few lines are enough to tell.
_REFUSALS_SHOWN = 10
_RESULTS = {mark: result for result, mark in driving.MARKS.items()}
_OUTCOMES = dict(
    zip(record.ACTED, ("running", "stalled", "done", "failed", "other", "pruned"), strict=True)
)
NO_WORKER = "No worker is alive, so nothing runs until one starts."


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """The first signal lets the runs in hand finish. A second acts as usual."""
    stop = threading.Event()
    before: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        # From another thread: this one may be holding the event's lock.
        threading.Thread(target=stop.set).start()

    if threading.current_thread() is threading.main_thread():
        before.update({n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM)})
    try:
        yield stop
    finally:
        restore()


def carry_out(
    context: AppContext,
    action: Action,
    runs: Sequence[str],
    about: Cause | Batch | None,
    wait: bool,
    as_json: bool,
) -> None:
    out, receipts = Output(), dict[str, Receipt]()
    with interruptible() as interrupted:
        batch = steering.begin(context, action, runs, owner := fresh(), about)
        driver = driving.Driver(
            context, batch.id, owner, lambda one: receipts.update({one.id: one})
        )
        try:
            batch = _drive(out, driver, batch, wait, interrupted)
        except JournalUnavailable:
            out.aside("A worker goes on with it once the journal is back.", "yellow")
            raise
    refusals = [reason for _, mark, reason in batch.reasons if mark == REFUSED]
    tell_refusals(out, refusals, batch.count(REFUSED))
    if as_json:
        marked = zip(runs, batch.marks, strict=True)
        out.json([_row(run, mark, receipts.get(run)) for run, mark in marked if mark != LEFT])
    else:
        of = f" of cause {batch.cause} ({batch.about})" if batch.cause else ""
        out.line(one_line(f"{words.title(batch)}{of}: {words.tally(batch)}."))
    _advise(out, context, batch)
    left = phrases.count(batch.count(LEFT), "run")
    if driver.outage:
        raise driver.outage
    if interrupted.is_set() and not (batch.ended and LEFT not in batch.marks):
        rest = f"with {left} left. Repeat it to go on" * (LEFT in batch.marks)
        raise Problem(f"Interrupted {rest or 'while its runs go on'}.", shell.INTERRUPTED)
    if batch.stopped:
        raise Problem(f"It has stopped with {left} left. {batch.stopped}", shell.REFUSED)
    if batch.count(REFUSED) or (wait and batch.count(FAILED)):
        raise SystemExit(shell.REFUSED)


def tell_refusals(out: Output, reasons: Sequence[str], total: int) -> None:
    for reason in (shown := reasons[:_REFUSALS_SHOWN]):
        out.aside(reworded(reason), "yellow")
    if more := total - len(shown):
        out.aside(f"And {more:,} more refused. --json lists them all.")


def _drive(
    out: Output, driver: driving.Driver, batch: Batch, wait: bool, interrupted: threading.Event
) -> Batch:
    context, store = driver.context, driver.context.store
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=out.err, disable=not out.err.is_terminal) as progress:
        bar, pause = progress.add_task("", total=batch.total), 0
        while True:
            # Asked once a turn, or a signal in mid-turn would leave the batch to the workers.
            if leaving := interrupted.wait(pause / 1000):
                steering.stop(context, batch.id, f"{audit.system_user()} interrupted it.")
            due = driver.advance()
            batch = record.read(store, batch.id) or batch
            over = batch.handled - batch.count(RUNNING)
            progress.update(bar, completed=over, description=words.tally(batch))
            if due is None:
                return batch
            pause, idle = due, not batch.is_acting or driving.is_on_trial(batch)
            in_vain = not (wait and batch.count(RUNNING) and store.workers())
            if leaving or (idle and in_vain and not interrupted.is_set()):
                driver.let_go()
                return batch


def _row(run: str, mark: str, receipt: Receipt | None) -> dict[str, object]:
    reason = reworded(receipt.reason) if receipt else ""
    result = _RESULTS.get(mark, "done")
    return {"id": run, "result": result, "reason": reason, "outcome": _OUTCOMES.get(mark)}


def _advise(out: Output, context: AppContext, batch: Batch) -> None:
    if batch.verb in ("resume", "roll back") and batch.count(*record.ACTED) > 1:
        out.aside(f"Rate: {words.pace(batch)}.")
    if not batch.ended and not context.store.workers():
        out.aside(NO_WORKER, "yellow")
    if batch.is_acting:
        out.aside(f"Workers send the rest, unless the first {record.TRIAL} all fail.")
    if not batch.ended and batch.cause:
        out.aside(f"See how it goes: {command_line('runs', '--cause', batch.cause)}")
    for run in record.runs_at(context.store, batch.id, batch.positions(FAILED)[:1]).values():
        out.aside(f"See why: {command_line('show', run)}")
    if batch.verb == "dismiss" and batch.count(DONE):
        out.aside(f"To undo it: {command_line('dismiss', '--undo', batch.id)}")


def outcome_of(out: Output, context: AppContext, action: Action, run: str, wait: bool) -> str:
    """Of an action on one run. It waits for as long as the run can advance."""
    store = context.store

    def look() -> tuple[str, Head | None]:
        head = next(iter(store.heads([run])), None)
        return driving.mark_of(action.verb, head), head

    mark, head = look()
    if mark == RUNNING and wait and store.workers():
        out.aside("Waiting for it to end. It goes on if you press Ctrl-C.")
        with interruptible() as interrupted:
            while mark == RUNNING and store.workers():
                if interrupted.wait(0.1):
                    raise Problem("Interrupted while the run goes on.", shell.INTERRUPTED)
                mark, head = look()
    if mark == RUNNING and not store.workers():
        out.aside(NO_WORKER, "yellow")
    if head and mark not in (RUNNING, record.GONE):
        [listed] = browse.listed(context, [head])
        ending = "is stalled" if mark == record.STALLED else f"ended as {head.state}"
        late = "The cancel came too late. " * (action.verb == "cancel" and mark == record.OTHER)
        why = f": {listed.why}" if listed.why and mark != DONE else "."
        out.aside(one_line(f"{late}It {ending.replace('_', ' ')}{why}"), "")
    if mark != DONE:
        out.aside(f"See {'how it goes' if mark == RUNNING else 'why'}: {command_line('show', run)}")
    return _OUTCOMES[mark]
