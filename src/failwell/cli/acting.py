"""The commands that change runs: ``resume``, ``roll-back``, ``cancel`` and ``dismiss``."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click

from failwell.cli import batches, shell
from failwell.cli.output import Output
from failwell.cli.shell import Problem, command_line, parsed, reworded, with_context
from failwell.context import AppContext
from failwell.core.redaction.redact import one_line
from failwell.core.report import phrases
from failwell.core.ticket import fresh
from failwell.engine import finding
from failwell.engine.cancel import require_terminate
from failwell.engine.resume.choice import Options
from failwell.engine.undo.deciding import Answers
from failwell.errors import UnknownRun
from failwell.hooks.install import install
from failwell.operate import bulk, lookup, values
from failwell.operate.batch import choosing, record, steering, words
from failwell.operate.batch.record import Batch
from failwell.operate.browse import Cause
from failwell.operate.bulk import PAST, Action, Receipt

_BEGAN = PAST | {"cancel": "cancelling", "roll back": "rolling back"}
_wait_option = click.option(
    "--wait/--no-wait", default=True, help="Whether to stay until the runs have ended."
)
_keep_going_option = click.option(
    "--keep-going", is_flag=True, help=f"Do not stop if the first {record.TRIAL} runs all fail."
)


def _acting(command: Callable[..., None]) -> click.Command:
    shared = (
        click.argument("ids", metavar="[ID]...", nargs=-1),
        click.option("--cause", metavar="ID", help="Every run of this cause."),
        click.option("-y", "--yes", is_flag=True, help="Do not ask first."),
        click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing."),
        click.option(
            "--rate", metavar="N/s", callback=parsed(bulk.rate), help="Such as 20/s or 500/m."
        ),
        click.option(
            "--replace", "take_over", is_flag=True, help="Stop another action on the cause."
        ),
        shell.json_option,
    )
    for parameter in reversed(shared):
        command = parameter(command)
    return click.command()(command)


def _values(pairs: Sequence[str]) -> dict[str, object]:
    found = {}
    for pair in pairs:
        step, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"{pair!r} has no value. Write STEP=VALUE, or STEP=null for none.")
        found[step] = values.result(text)
    return found


def _corrections(pairs: Sequence[str]) -> dict[str | None, dict[str, object]]:
    found: dict[str | None, dict[str, object]] = {}
    for pair in pairs:
        target, equals, text = pair.partition("=")
        step, _, name = target.removesuffix(":").strip().rpartition(".")
        if not (equals and name):
            raise ValueError(f"{pair!r} is not NAME=VALUE, such as currency=EUR.")
        text = text.lstrip() if target.endswith(" ") else text  # As in "currency = EUR".
        value = values.argument(name, text, exact=target.endswith(":"))
        found.setdefault(step or None, {})[name] = value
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
@_keep_going_option
@_wait_option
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
        for step, named in given.items():
            arguments.setdefault(step and lookup.step_or_task(run, step), {}).update(named)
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
@_keep_going_option
@_wait_option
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
@_wait_option
@with_context
def cancel(context: AppContext, terminate: bool, unseen: bool, **shared: Any) -> None:
    """Let no further step of a run start."""
    if terminate:
        require_terminate(context)
    _perform(context, Action("cancel", terminate=terminate, unseen=unseen), **shared)


@_acting
@click.option("--undo", is_flag=True, help="Put back these runs, or those of an earlier dismissal.")
@with_context
def dismiss(context: AppContext, undo: bool, **shared: Any) -> None:
    """Take runs off the list of causes. They can still be resumed."""
    if undo and shared["cause"]:
        raise Problem("--undo takes the id that dismiss printed, or those of runs.", shell.USAGE)
    _perform(context, Action("restore" if undo else "dismiss"), **shared)


def _perform(
    context: AppContext,
    action: Action,
    *,
    ids: Sequence[str],
    cause: str | None,
    yes: bool,
    dry_run: bool,
    rate: float | None,
    take_over: bool,
    as_json: bool,
    wait: bool = True,
    keep_going: bool = False,
) -> None:
    if bool(ids) == (cause is not None):
        raise Problem("Give either the ids of runs, or --cause ID.", shell.USAGE)
    install(context.app)
    action = replace(action, dry_run=dry_run, rate=rate, keep_going=keep_going, id=fresh(8))
    about: Cause | Batch | None = None
    if cause is not None:
        about = lookup.cause(context, cause)
        action, until = replace(action, cause=about.id), choosing.extent(context, about.id).until
        runs = choosing.runs_of(context, about.id, action.verb, until)
    elif about := _dismissal(context, action, ids):
        action, runs = replace(action, undoes=about.id), steering.dismissed_by(context, about)
    else:
        runs = list(dict.fromkeys(_run_id(context, action, typed) for typed in ids))
        if len(ids) == 1:
            return _on_one(context, action, runs[0], wait, as_json)
    out, rival = Output(), steering.rival(context, action.cause or "")
    if dry_run:
        return _rehearse(context, action, runs, as_json)
    if not (runs or rival):
        nothing = f"No run{_of(about)} is running, so there is nothing to cancel."
        nothing = nothing if action.verb == "cancel" else f"There is nothing to {action.verb}."
        return out.json([]) if as_json else out.line(one_line(nothing))
    if rival and not (take_over or action.verb == "cancel"):
        raise Problem(f"{words.under_way(rival)} Pass --replace to stop it.", shell.REFUSED)
    _announce(context, action, len(runs), about, rival)
    if not yes:
        shell.confirm()
    if rival:
        steering.give_way(context, rival, action)
        if action.verb == "cancel":  # With those that it has resumed meanwhile.
            runs = choosing.runs_of(context, rival.cause, "cancel", until)
    return batches.carry_out(context, action, runs, about, wait, as_json)


def _announce(
    context: AppContext, action: Action, runs: int, about: Cause | Batch | None, rival: Batch | None
) -> None:
    out = Output()
    out.aside(one_line(_intention(action, runs, _of(about))), "")
    for other, shared in choosing.others(context, about) if isinstance(about, Cause) else ():
        also = f"{shared:,} of the {phrases.count(other.runs, 'run')}{_of(other)}"
        out.aside(one_line(f"That includes {also}."), "yellow")
    if rival:
        out.aside(one_line(f"{words.under_way(rival)} This stops it."), "yellow")


def _dismissal(context: AppContext, action: Action, ids: Sequence[str]) -> Batch | None:
    typed = ids[0].strip().lower()
    named = action.verb == "restore" and len(ids) == 1 and typed.isalnum()
    return record.read(context.store, typed) if named else None


def _of(about: Cause | Batch | None) -> str:
    if isinstance(about, Cause):
        return f" of cause {about.id} ({about.type} in {about.task})"
    return ""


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
        if action.verb == "restore":
            better = command_line("dismiss", "--undo", "RUN")
        raise Problem(f"{found.id} is a cause, not a run. Type: {better}", shell.USAGE)
    return found


def _intention(action: Action, number: int, about: str) -> str:
    names = ", ".join(name for named in action.options.arguments.values() for name in named)
    extras = [
        names and one_line(f"giving each the same {names}"),
        action.options.rerun_lost and "running lost steps again",
        action.options.rerun_expired and "running expired steps",
        action.verb == "dismiss" and not action.cause and "whatever other causes they have",
        action.verb == "roll back" and "after which none can go forward again",
        action.terminate and "killing their running steps",
        action.rate and f"at most {words.rate(action.rate)}",
    ]
    details = "".join(f", {extra}" for extra in extras if extra)
    return f"This will {action.verb} {phrases.count(number, 'run')}{about}{details}."


def _rehearse(context: AppContext, action: Action, runs: Sequence[str], as_json: bool) -> None:
    out, receipts = Output(), [_apply(context, action, run) for run in runs]
    results = Counter(receipt.result for receipt in receipts)
    refusals = [one.reason for one in receipts if one.result == "refused"]
    batches.tell_refusals(out, refusals, len(refusals))
    parts = [
        f"Would {action.verb} {phrases.count(results['done'], 'run')}.",
        results["skipped"] and f"Skipped {results['skipped']:,} with nothing to {action.verb} now.",
        results["unconfirmed"]
        and f"{results['unconfirmed']:,} unconfirmed: mistyped, or not yet seen by a worker.",
        results["refused"] and f"{results['refused']:,} refused.",
    ]
    if as_json:
        out.json([receipt._asdict() | {"outcome": None} for receipt in receipts])
    else:
        out.line(" ".join(str(part) for part in parts if part))
    if refusals:
        sys.exit(shell.REFUSED)


def _apply(context: AppContext, action: Action, run: str) -> Receipt:
    receipt = bulk.apply(context, action, run)
    return receipt._replace(reason=reworded(receipt.reason))


def _on_one(context: AppContext, action: Action, run: str, wait: bool, as_json: bool) -> None:
    out, receipt = Output(), _apply(context, action, run)
    acted = receipt.result == "done" and not action.dry_run
    outcome = "done" if acted else None
    if receipt.result == "unconfirmed" and not as_json:
        out.line(receipt.reason)
    elif receipt.result == "done" and not as_json:
        did = f"Would {action.verb}" if action.dry_run else _BEGAN[action.verb].capitalize()
        out.line(one_line(f"{did} run {run}. {receipt.reason}".strip()))
    if acted and action.verb in bulk.GOES_ON:
        outcome = batches.outcome_of(out, context, action, run, wait)
    elif acted and action.verb == "dismiss":
        out.aside(f"To undo it: {command_line('dismiss', '--undo', run)}")
    if as_json:
        out.json([receipt._asdict() | {"outcome": outcome}])
    if receipt.result in ("skipped", "refused"):
        raise Problem(receipt.reason, shell.REFUSED)
    if outcome == "failed" and wait:
        sys.exit(shell.REFUSED)
