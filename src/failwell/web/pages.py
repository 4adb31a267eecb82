"""The pages that change nothing."""

from typing import Any

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue

from failwell.actions import browse, bulk, lookup, report
from failwell.actions.site import Site
from failwell.journal.store import UNSUCCESSFUL
from failwell.model.run import Run, Step
from failwell.model.states import RUN_STATES
from failwell.settings import duration
from failwell.web import graph
from failwell.web.rendering import context, page

routes = Blueprint("pages", __name__)

CAUSES, RUNS, STEPS = 20, 50, 100
_LAST_PAGE = 100_000
_FILTERS = ("state", "task", "cause", "since")


def _number(name: str = "page") -> int:
    return min(max(request.args.get(name, 1, type=int), 1), _LAST_PAGE)


def _part(items: list[Any], size: int, name: str = "page") -> dict[str, Any]:
    """One page of a list. A page beyond the end gives the last."""
    number = min(_number(name), max(1, -(-len(items) // size)))
    shown = items[(number - 1) * size : number * size]
    return {"shown": shown, "number": number, "more": number * size < len(items), "name": name}


@routes.app_template_global()
def with_page(name: str, number: int) -> str:
    kept = {key: value for key in (*_FILTERS, "page", "stops") if (value := request.args.get(key))}
    values: dict[str, Any] = {**kept, **(request.view_args or {}), name: number}
    return url_for(request.endpoint or "", **values)


@routes.get("/")
def causes() -> str:
    site = context().site
    found = browse.causes(site)
    failures = [cause for cause in found if not cause.expected]
    expected = [cause for cause in found if cause.expected]
    parts = _part(failures, CAUSES), _part(expected, CAUSES // 2, "stops")
    return page(
        "causes.html",
        failures=parts[0],
        expected=parts[1],
        open_causes=len(failures),
        bars=browse.histograms(site, [*parts[0]["shown"], *parts[1]["shown"]]),
        running=browse.totals(site, ["running"])["running"],
        workers=browse.workers(site),
        recent=browse.runs(site, browse.Filter(), limit=8),
    )


@routes.get("/causes/<id>")
def cause(id: str) -> str:
    site = context().site
    found = lookup.cause(site, id)
    record = lookup.example(site, found)
    example = record and report.view(site, record)
    return page(
        "cause.html",
        cause=found,
        bars=browse.histograms(site, [found], longest=24 * 60)[found.id],
        example=example,
        error=example and lookup.error_of(example, found),
        resuming=browse.is_being_resumed(site, found),
        runs=browse.runs(site, browse.Filter(cause=found.id), limit=10),
    )


@routes.get("/runs")
def runs() -> ResponseReturnValue:
    site, number = context().site, _number()
    typed = {name: request.args.get(name, "").strip() for name in _FILTERS}
    found, problem, status = [], "", 200
    try:
        found = browse.runs(site, _filter(site, typed), RUNS + 1, (number - 1) * RUNS)
    except (ValueError, lookup.NoMatch, lookup.Ambiguous) as error:
        problem, status = str(error), 422
    part = {"shown": found[:RUNS], "number": number, "more": len(found) > RUNS, "name": "page"}
    states = (UNSUCCESSFUL, *RUN_STATES)
    return page("runs.html", runs=part, typed=typed, states=states, problem=problem), status


def _filter(site: Site, typed: dict[str, str]) -> browse.Filter:
    try:
        since = duration(typed["since"]) if typed["since"] else None
    except ValueError:
        raise ValueError(f"{typed['since']!r} is not an age. Use one such as 12h or 7d.") from None
    return browse.Filter(
        browse.states([typed["state"]]),
        typed["task"] and lookup.task(site, typed["task"]),
        typed["cause"] and lookup.whole_cause_id(site, typed["cause"]),
        since,
    )


@routes.get("/search")
def search() -> ResponseReturnValue:
    site, typed = context().site, request.args.get("id", "")
    if not typed.strip():
        return redirect(url_for(".runs"))
    try:
        found = lookup.run_or_cause(site, typed)
    except lookup.Ambiguous as several:
        return page("matches.html", typed=typed, matches=several.matches)
    if isinstance(found, str):
        return redirect(url_for(".run", id=found))
    return redirect(url_for(".cause", id=found.id))


@routes.get("/runs/<id>")
def run(id: str, refusal: str = "") -> str:
    site = context().site
    record = lookup.record(site, id)
    found = report.view(site, record)
    steps = _worth_listing(found)
    numbers = {step.id: number for number, step in enumerate(steps, 1)}
    return page(
        "run.html",
        run=found,
        steps=steps,
        numbers=numbers,
        graph=graph.draw(found.tree, numbers),
        causes=browse.cause_ids(record),
        way=None if found.state in ("running", "succeeded") else bulk.way_on(site, record),
        did=bulk.PAST.get(request.args.get("did", "")),
        refusal=refusal,
    )


def _worth_listing(run: Run) -> list[Step]:
    """In workflow order. Of a large run, those that went wrong or are running come first."""

    def dullness(step: Step) -> tuple[bool, ...]:
        return step is not run.cause, step.outcome == "succeeded", step.state != "running"

    chosen = {step.id for step in sorted(run.steps, key=dullness)[:STEPS]}
    return [step for step in run.steps if step.id in chosen]
