"""The command that erases runs: ``forget``."""

import sys
from collections import Counter
from collections.abc import Sequence

import click

from failwell.cli import shell
from failwell.cli.output import Output
from failwell.cli.shell import Problem, parsed, with_context
from failwell.context import AppContext
from failwell.core.report import phrases
from failwell.core.search.query import Query
from failwell.engine import finding
from failwell.engine.forget import erasing
from failwell.errors import FailwellError
from failwell.hooks.install import install
from failwell.operate import browse, forgetting, lookup, search
from failwell.operate.browse import Listed
from failwell.operate.bulk import Receipt, is_outage


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--search",
    "query",
    metavar="WORDS",
    callback=parsed(Query),
    help="Every run that runs --search finds.",
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
@shell.json_option
@with_context
def forget(
    context: AppContext,
    ids: Sequence[str],
    query: Query | None,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Erase ended runs and their results, for good."""
    if bool(ids) == bool(query):
        raise Problem("Give either the ids of runs, or --search WORDS.", shell.USAGE)
    install(context.app)
    out, named = Output(), [finding.find(context.store, one, half_erased=True) for one in ids]
    if query:
        found = search.listed(context, search.every(context, browse.Filter(), query), sys.maxsize)
    else:
        meant = (
            one.head.id if one else lookup.run_id(context, typed)
            for one, typed in zip(named, ids, strict=True)
        )
        found = browse.listed(context, context.store.heads([*dict.fromkeys(meant)]))
    # The start of an id may be that of another run than the one meant, and this has no undo.
    is_plain = len(named) == 1 and all(named)
    if found and not as_json and (dry_run or not is_plain):
        _list(out, found)
    if found and not (is_plain or dry_run or yes):
        out.aside(f"This will erase {phrases.count(len(found), 'run')}, for good.", "")
        shell.confirm()
    receipts: list[Receipt] = []
    try:
        receipts.extend(_one(out, context, run.id, dry_run) for run in found)
    finally:
        # Also after an outage, since some runs may be gone by then.
        results = Counter(receipt.result for receipt in receipts)
        if as_json:
            out.json([receipt._asdict() for receipt in receipts])
        else:
            did = (
                f"{'Would erase' if dry_run else 'Erased'} {phrases.count(results['done'], 'run')}."
            )
            out.line(did + f" {results['refused']:,} refused." * bool(results["refused"]))
    if results["refused"]:
        sys.exit(shell.REFUSED)


def _list(out: Output, found: list[Listed]) -> None:
    rows = [
        [
            *(out.id(run.id), run.state, run.task, out.time(run.updated)),
            "; ".join(one.text for one in run.matched) or run.about,
        ]
        for run in found
    ]
    out.table(["RUN", "STATE", "TASK", "UPDATED", "FOR"], rows)


def _one(out: Output, context: AppContext, run: str, dry_run: bool) -> Receipt:
    if (record := context.store.load(run)) is None:
        return Receipt(run, "skipped", f"Run {run} has just been pruned.")
    try:
        erasing.check(record) if dry_run else forgetting.forget(context, record)
    except FailwellError as error:
        if is_outage(error):
            raise
        out.aside(str(error), "yellow")
        return Receipt(run, "refused", str(error))
    return Receipt(run, "done")
