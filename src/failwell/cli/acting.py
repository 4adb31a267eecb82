"""The commands that change runs: ``resume``, ``roll-back``, ``cancel`` and ``dismiss``."""

import json
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from failwell.cli import shell
from failwell.cli.output import Output
from failwell.cli.shell import Problem, command_line, parsed, reworded, with_context
from failwell.context import AppContext
from failwell.core.redaction.redact import one_line
from failwell.core.report import phrases
from failwell.engine import finding
from failwell.engine.resume.choice import Options
from failwell.engine.resume.typed import Typed
from failwell.engine.undo.deciding import Answers
from failwell.errors import UnknownRun
from failwell.hooks.install import install
from failwell.operate import bulk, lookup
from failwell.operate.bulk import PAST, Action, Receipt

#: A whole cause often refuses for one reason, which a few lines are enough to tell.
_REFUSALS_SHOWN = 10


def _acting(command: Callable[..., None]) -> click.Command:
    shared = (
        click.argument("ids", metavar="[ID]...", nargs=-1),
        click.option("--cause", metavar="ID", help="Every run of this cause."),
        click.option("-y", "--yes", is_flag=True, help="Do not ask first."),
        click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing."),
        click.option(
            "--rate", metavar="N/s", callback=parsed(bulk.rate), help="Such as 20/s or 500/m."
        ),
        shell.json_option,
    )
    for parameter in reversed(shared):
        command = parameter(command)
    return click.command()(command)


def _values(pairs: Sequence[str]) -> dict[str, object]:
    values = {}
    for pair in pairs:
        step, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"{pair!r} has no value. Write STEP=VALUE, or STEP=null for none.")
        try:
            values[step] = json.loads(text)
        except ValueError as error:
            if text.lstrip().startswith(("{", "[", '"')):
                raise ValueError(f"{text!r} is not valid JSON ({error}).") from None
            values[step] = text
    return values


def _corrections(pairs: Sequence[str]) -> dict[str | None, dict[str, object]]:
    found: dict[str | None, dict[str, object]] = {}
    for pair in pairs:
        target, equals, text = pair.partition("=")
        step, _, name = target.removesuffix(":").strip().rpartition(".")
        if not (equals and name):
            raise ValueError(f"{pair!r} is not NAME=VALUE, such as currency=EUR.")
        exact = target.endswith(":")
        try:
            value = json.loads(text, parse_constant=str)
        except (ValueError, RecursionError) as error:
            if exact:
                raise ValueError(f"what follows {target}= is not valid JSON ({error}).") from None
            value = text
        found.setdefault(step or None, {})[name] = value if exact else Typed(text, value)
    return found


@_acting
@click.option(
    "--set",
    "arguments",
    multiple=True,
    metavar="[STEP.]NAME=VALUE",
    callback=parsed(_corrections),
    help="Correct an argument, keeping its type; NAME:=JSON gives it another. Repeatable.",
)
@click.option("--rerun-lost", is_flag=True, help="Run lost steps, which may have done their work.")
@click.option("--rerun-expired", is_flag=True, help="Run steps that are past their expires.")
@click.option(
    "--done",
    multiple=True,
    metavar="STEP=VALUE",
    callback=parsed(_values),
    help="Use this JSON or text as the step's result, and do not run it. Repeatable.",
)
@with_context
def resume(
    context: AppContext,
    rerun_lost: bool,
    rerun_expired: bool,
    done: dict[str, object],
    arguments: dict[str | None, dict[str, object]],
    **shared: Any,
) -> None:
    """Run what did not succeed, and everything after it."""
    one_run = not shared["cause"] and len(shared["ids"]) == 1
    if done and not one_run:
        raise Problem("--done is for the steps of one run. Give that run's id.", shell.USAGE)
    if one_run and (done or any(arguments)):
        run = finding.view(context, lookup.record(context, shared["ids"][0]))
        done = {lookup.step_id(run, step): value for step, value in done.items()}
        given, arguments = arguments, {}
        for step, values in given.items():
            arguments.setdefault(step and lookup.step_or_task(run, step), {}).update(values)
    options = Options(rerun_lost, rerun_expired, done, arguments)
    _perform(context, Action("resume", options), **shared)


@_acting
@click.option(
    "--done",
    multiple=True,
    metavar="STEP=VALUE",
    callback=parsed(_values),
    help="A step in doubt has done its work, with this JSON or text as its result. Repeatable.",
)
@click.option("--not-done", multiple=True, metavar="STEP", help="It has not. Repeatable.")
@with_context
def roll_back(
    context: AppContext, done: dict[str, object], not_done: Sequence[str], **shared: Any
) -> None:
    """Undo the undoable steps that succeeded, last first, for good."""
    if done or not_done:
        if shared["cause"] or len(shared["ids"]) != 1:
            text = "--done and --not-done are for the steps of one run. Give that run's id."
            raise Problem(text, shell.USAGE)
        run = finding.view(context, lookup.record(context, shared["ids"][0]))
        done = {lookup.step_or_task(run, step): value for step, value in done.items()}
        not_done = [lookup.step_or_task(run, step) for step in not_done]
    _perform(context, Action("roll back", answers=Answers.of(done, not_done)), **shared)


@_acting
@click.option("--terminate", is_flag=True, help="Also kill the steps that are running.")
@click.option(
    "--unseen", is_flag=True, help="The ids are complete, and no worker may have seen them yet."
)
@with_context
def cancel(context: AppContext, terminate: bool, unseen: bool, **shared: Any) -> None:
    """Let no further step of a run start."""
    _perform(context, Action("cancel", terminate=terminate, unseen=unseen), **shared)


@_acting
@with_context
def dismiss(context: AppContext, **shared: Any) -> None:
    """Take runs off the list of causes. They can still be resumed."""
    _perform(context, Action("dismiss"), **shared)


def _perform(
    context: AppContext,
    action: Action,
    *,
    ids: Sequence[str],
    cause: str | None,
    yes: bool,
    dry_run: bool,
    rate: float | None,
    as_json: bool,
) -> None:
    if bool(ids) == (cause is not None):
        raise Problem("Give either the ids of runs, or --cause ID.", shell.USAGE)
    install(context.app)
    out, about = Output(), ""
    action = replace(action, dry_run=dry_run, rate=rate)
    if cause is None:
        runs = list(dict.fromkeys(_run_id(context, action, typed) for typed in ids))
    else:
        found = lookup.cause(context, cause)
        action = replace(action, cause=found.id)
        runs = bulk.runs_of(context, found.id, action.verb)
        about = one_line(f" of cause {found.id} ({found.type} in {found.task})")
    many = cause is not None or len(ids) > 1
    if many and runs and not dry_run:
        out.aside(_intention(action, len(runs), about), "")
        if not yes:
            shell.confirm()
    receipts: list[Receipt] = []
    try:
        _work(out, context, action, runs, receipts, many)
    finally:
        # Also after an outage, since some runs may have been changed by then.
        if as_json:
            out.json([receipt._asdict() for receipt in receipts])
        elif many and (receipts or not runs):
            out.line(_summary(action, receipts, about))
    if len(receipts) < len(runs):
        left = phrases.count(len(runs) - len(receipts), "run")
        raise Problem(f"Interrupted with {left} left. Repeat it to go on.", shell.INTERRUPTED)
    if not many:
        _report_one(out, action, receipts[0], as_json)
    elif any(receipt.result == "refused" for receipt in receipts):
        sys.exit(shell.REFUSED)


def _run_id(context: AppContext, action: Action, typed: str) -> str:
    if action.unseen and typed.strip():
        record = finding.find(context.store, typed)
        return record.head.id if record else typed.strip()
    try:
        found = lookup.run_or_cause(context, typed)
    except UnknownRun as error:
        hint = " To cancel a task that is still queued, add --unseen." * (action.verb == "cancel")
        raise Problem(f"{error}{hint}", shell.NOT_FOUND) from None
    if not isinstance(found, str):
        better = command_line(action.verb.replace(" ", "-"), "--cause", found.id)
        raise Problem(f"{found.id} is a cause, not a run. Type: {better}", shell.USAGE)
    return found


def _intention(action: Action, number: int, about: str) -> str:
    names = ", ".join(name for values in action.options.arguments.values() for name in values)
    extras = [
        names and one_line(f"giving each the same {names}"),
        action.options.rerun_lost and "running lost steps again",
        action.options.rerun_expired and "running expired steps",
        action.verb == "dismiss" and "whatever other causes they have",
        action.verb == "roll back" and "after which none can go forward again",
        action.terminate and "killing their running steps",
        action.rate and f"at most {action.rate:.3g} a second",
    ]
    details = "".join(f", {extra}" for extra in extras if extra)
    return f"This will {action.verb} {phrases.count(number, 'run')}{about}{details}."


@contextmanager
def _interruptible() -> Iterator[threading.Event]:
    """The first signal lets the run in hand finish. A second acts as usual."""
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


def _work(
    out: Output,
    context: AppContext,
    action: Action,
    runs: list[str],
    receipts: list[Receipt],
    many: bool,
) -> None:
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    hidden = not (many and out.err.is_terminal)
    refused = 0
    with _interruptible() as stop, Progress(*columns, console=out.err, disable=hidden) as progress:
        bar = progress.add_task(action.verb, total=len(runs))
        for receipt in bulk.carry_out(context, action, runs, stop):
            receipts.append(receipt._replace(reason=reworded(receipt.reason)))
            progress.advance(bar)
            if many and receipt.result == "refused":
                refused += 1
                if refused <= _REFUSALS_SHOWN:
                    out.aside(receipts[-1].reason, "yellow")
    if refused > _REFUSALS_SHOWN:
        out.aside(f"And {refused - _REFUSALS_SHOWN:,} more refused. --json lists them all.")


def _did(action: Action) -> str:
    return f"Would {action.verb}" if action.dry_run else PAST[action.verb].capitalize()


def _summary(action: Action, receipts: list[Receipt], about: str) -> str:
    if not receipts and action.verb == "cancel":
        return f"No run{about} is running, so there is nothing to cancel."
    results = Counter(receipt.result for receipt in receipts)
    parts = [
        f"{_did(action)} {phrases.count(results['done'], 'run')}{about}.",
        results["skipped"] and f"Skipped {results['skipped']:,} with nothing to {action.verb} now.",
        results["unconfirmed"]
        and f"{results['unconfirmed']:,} unconfirmed: mistyped, or not yet seen by a worker.",
        results["refused"] and f"{results['refused']:,} refused.",
    ]
    return " ".join(str(part) for part in parts if part)


def _report_one(out: Output, action: Action, receipt: Receipt, as_json: bool) -> None:
    if receipt.result == "unconfirmed":
        if not as_json:
            out.line(one_line(receipt.reason))
        return
    if receipt.result != "done":
        raise Problem(receipt.reason, shell.REFUSED)
    if not as_json:
        out.line(one_line(f"{_did(action)} run {receipt.id}. {receipt.reason}".strip()))
        if action.verb in ("resume", "roll back") and not action.dry_run:
            out.aside(f"See how it goes: {command_line('show', receipt.id)}")
