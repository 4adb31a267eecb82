"""The commands that change nothing: ``causes``, ``runs`` and ``show``."""

import re

import click
from rich.text import Text

from failwell.cli.output import STYLES, Output
from failwell.cli.shell import command_line, json_option, parsed, reworded, with_context
from failwell.context import AppContext
from failwell.core.records import Record
from failwell.core.redaction.redact import one_line
from failwell.core.report import phrases
from failwell.core.report.assemble import assemble
from failwell.core.report.run import Run, Step
from failwell.core.search.query import Query
from failwell.engine import finding
from failwell.engine.stalls import judging
from failwell.engine.undo import deciding
from failwell.operate import browse, bulk, lookup, search
from failwell.operate.browse import Cause
from failwell.settings import duration

_EVERYTHING = 2**31 - 2
_STATE_IN_TREE = re.compile(rf"(?:\)|^run \S+) ({'|'.join(STYLES)})(?=[:,]|$)")


def _limit(typed: str) -> int:
    text = typed.strip().lower().replace(",", "")
    number = 0 if text == "all" else int(text)
    if number < 0:
        raise ValueError(typed)
    return min(number, _EVERYTHING) or _EVERYTHING


_LIMIT = parsed(_limit, "a number of lines. Use one such as 200, or 'all'")


@click.command()
@click.option(
    "-n", "--limit", metavar="N", callback=_LIMIT, help="At most N of each sort, or 'all'."
)
@json_option
@with_context
def causes(context: AppContext, limit: int | None, as_json: bool) -> None:
    """List why runs did not succeed, the largest cause first."""
    out, found = Output(), browse.causes(context)
    limit = limit or (30 if out.terminal and not as_json else _EVERYTHING)
    failures = [cause for cause in found if not cause.expected]
    expected = [cause for cause in found if cause.expected]
    if as_json:
        out.json([cause.as_dict() for cause in failures[:limit] + expected[:limit]])
        return
    if failures:
        _list_causes(out, failures, limit)
    else:
        out.aside(f"No open causes in {one_line(context.namespace)}.", "green")
    if expected:
        out.aside("\nExpected endings", "bold")
        _list_causes(out, expected, limit)
    if failures:
        out.aside(f"\nLook at an example:  {command_line('show', failures[0].id)}")
        out.aside(f"Resume all its runs: {command_line('resume', '--cause', failures[0].id)}")


def _list_causes(out: Output, found: list[Cause], limit: int) -> None:
    headings = ["CAUSE", "RUNS", "KIND", "TASK", "LAST", "ERROR"]
    rows = [
        [
            cause.id,
            out.number(cause.runs),
            phrases.kind(cause.kind),
            cause.task,
            out.time(cause.last),
            ": ".join(filter(None, (cause.type, cause.message))),
        ]
        for cause in found[:limit]
    ]
    out.table(headings, rows)
    if len(found) > limit:
        out.aside(f"And {len(found) - limit:,} more. See them with --limit all.")


@click.command()
@click.option(
    "--search",
    "query",
    metavar="WORDS",
    callback=parsed(Query),
    help="Runs with these words in their key, arguments, stamps or errors, such as order=137.",
)
@click.option(
    "--state",
    "states",
    multiple=True,
    metavar="STATE",
    callback=parsed(browse.states),
    help="running, succeeded, partial, stopped, cancelled, failed, rolled_back or unsuccessful. "
    "Repeatable.",
)
@click.option("--task", metavar="NAME", help="Runs with a step of this task.")
@click.option("--cause", metavar="ID", help="Runs of this cause.")
@click.option(
    "--since",
    metavar="AGE",
    callback=parsed(duration, "an age. Use one such as 30m, 12h or 7d"),
    help="Runs that began or ended within this time, such as 12h.",
)
@click.option(
    "-n", "--limit", metavar="N", default="50", callback=_LIMIT, help="At most N (50), or 'all'."
)
@json_option
@with_context
def runs(
    context: AppContext,
    query: Query | None,
    states: list[str],
    task: str | None,
    cause: str | None,
    since: float | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, the newest first."""
    out = Output()
    wanted = search.filter_of(context, states, task or None, cause, since)
    if query:
        found = search.listed(context, search.every(context, wanted, query), limit + 1)
    else:
        found = browse.runs(context, wanted, limit + 1)
    if as_json:
        out.json([run.as_dict() for run in found[:limit]])
    elif found:
        rows = [
            [out.id(run.id), run.state, run.task, out.time(run.updated), run.about, run.why]
            for run in found[:limit]
        ]
        out.table(["RUN", "STATE", "TASK", "UPDATED", "FOR", "WHY"], rows)
    elif query or states or task or cause or since is not None:
        out.aside("No run matches these filters.")
    else:
        out.aside(
            f"No runs in {one_line(context.namespace)} yet. A run appears once a worker sees it."
        )
    if len(found) > limit:
        out.aside(f"These are the newest {limit:,}. See more with --limit N or --limit all.")


@click.command()
@click.argument("id")
@click.option("--full", is_flag=True, help="Keep Celery's own frames in the traceback.")
@json_option
@with_context
def show(context: AppContext, id: str, full: bool, as_json: bool) -> None:
    """Show a run's steps, its traceback and what to do next.

    ID is that of a run, a task or a group, or the start of one. A cause's id shows its latest run.
    """
    out, record = Output(), _run_or_example(context, id)
    if judging.without_workers(context, record):
        record = finding.require(context, record.head.id)
    run = finding.view(context, record)
    own_causes = browse.cause_ids(record)
    if as_json:
        out.json(run.as_dict() | {"causes": own_causes})
        return
    for line in str(run).split("\n"):
        text = Text(line)
        if state := _STATE_IN_TREE.search(line):
            text.stylize(STYLES[state[1]], *state.span(1))
        out.line(text)
    out.line(one_line(_facts(out, run)), "dim")
    for entry in run.history:
        detail = entry.detail and f": {entry.detail}"
        out.line(one_line(f"{out.time(entry.at)}  {entry.action} by {entry.by}{detail}"))
    if run.cause:
        _explain(out, run.cause, full)
    _advise(out, context, record, run, own_causes)


def _run_or_example(context: AppContext, typed: str) -> Record:
    found = lookup.run_or_cause(context, typed)
    if not isinstance(found, Cause):
        return finding.require(context, found)
    if example := lookup.example(context, found):
        return example
    raise lookup.NoMatch(f"Cause {found.id} has just gone away: it has no runs left.")


def _facts(out: Output, run: Run) -> str:
    facts = [
        f"started {out.time(run.started)}",
        run.ended and f"ended {out.time(run.ended)}",
        run.resumes and f"resumed {phrases.count(run.resumes, 'time')}",
        run.dismissed and "dismissed",
        run.parent and f"sent from run {run.parent}",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _explain(out: Output, step: Step, full: bool) -> None:
    heading = f"{step.task}[{step.id}] {step.state}"
    heading += f" on {step.worker}" if step.worker else ""
    heading += f" after {len(step.attempts)} attempts" if len(step.attempts) > 1 else ""
    error = step.error
    if error is None and step.failed_items:
        heading += f", but not its item {step.failed_items[0].key}"
        error = step.failed_items[0].error
    out.line()
    out.line(one_line(heading), "bold")
    if error:
        text = error.traceback or str(error)
        out.line((text if full else phrases.own_frames(text)).rstrip())


def _advise(
    out: Output, context: AppContext, record: Record, run: Run, own_causes: list[str]
) -> None:
    if run.state in ("succeeded", "rolled_back"):
        return
    out.line()
    advice: list[tuple[str, list[str]]] = []
    if run.state == "running" and (run.stalled or not record.is_undoing):
        advice.append(("Start no further step", ["cancel", run.id]))
    if run.stalled and run.stalled.reason == "no_consumer":
        out.line(one_line(f"It goes on by itself once a worker consumes {run.stalled.queue!r}."))
    elif run.state == "running" and not run.stalled:
        pass
    elif isinstance(way := bulk.way_on(context, record), str):
        out.line(reworded(way))
    else:
        flags = ["--rerun-lost"] * way.rerun_lost + ["--rerun-expired"] * way.rerun_expired
        label = "If its lost step is safe to repeat" if way.rerun_lost else "Go on from there"
        advice.append((label, ["resume", run.id, *flags]))
        killed = {one.id for one in map(record.latest, record.step_states) if one.was_killed}
        lost = [
            step
            for step in assemble(record).current
            if step.id in killed or (step.state == "lost" and step.halts)
        ]
        if way.rerun_lost and len(lost) == 1:
            done = ["--done", f"{lost[0].id}=VALUE", *flags[1:]]
            advice.append(("If it had done its work", ["resume", run.id, *done]))
        if own_causes:
            advice.append(("Resume all like it", ["resume", "--cause", own_causes[0], *flags]))
    undoable = any(one.undo for one in record.attempts.values()) and not record.is_undoing
    if undoable and run.state in deciding.ENDINGS:
        advice.append(("Undo it, for good", ["roll-back", run.id]))
    if own_causes and run.state != "running":
        advice.append(("Let it be", ["dismiss", run.id]))
    for label, words in advice:
        out.line(f"{label}:", "dim")
        out.line(f"  {command_line(*words)}")
