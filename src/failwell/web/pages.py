"""The pages that change nothing."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue

from failwell.context import AppContext
from failwell.core.report.run import Run, Step
from failwell.core.states import RUN_STATES
from failwell.engine import finding
from failwell.operate import browse, bulk, lookup
from failwell.settings import duration
from failwell.store.interface import UNSUCCESSFUL
from failwell.web import graph
from failwell.web.rendering import dashboard, page

T = TypeVar("T")

routes = Blueprint("pages", __name__)

CAUSES, RUNS, STEPS = 20, 50, 100
_LAST_PAGE = 100_000
_FILTERS = ("state", "task", "cause", "since")


def _number(name: str = "page") -> int:
    return min(max(request.args.get(name, 1, type=int), 1), _LAST_PAGE)


@dataclass(frozen=True)
class _Part(Generic[T]):
    shown: list[T]
    number: int
    more: bool
    #: That of its parameter in the URL.
    name: str = "page"


def _part(items: list[T], size: int, name: str = "page") -> _Part[T]:
    """One page of a list. A page beyond the end gives the last."""
    number = min(_number(name), max(1, -(-len(items) // size)))
    shown = items[(number - 1) * size : number * size]
    return _Part(shown, number, number * size < len(items), name)


@routes.app_template_global()
def with_page(name: str, number: int) -> str:
    kept = {key: value for key in (*_FILTERS, "page", "stops") if (value := request.args.get(key))}
    values: dict[str, Any] = {**kept, **(request.view_args or {}), name: number}
    return url_for(request.endpoint or "", **values)


@routes.get("/")
def causes() -> str:
    context = dashboard().context
    found = browse.causes(context)
    failures = [cause for cause in found if not cause.expected]
    expected = [cause for cause in found if cause.expected]
    parts = _part(failures, CAUSES), _part(expected, CAUSES // 2, "stops")
    return page(
        "causes.html",
        failures=parts[0],
        expected=parts[1],
        open_causes=len(failures),
        bars=browse.histograms(context, [*parts[0].shown, *parts[1].shown]),
        running=browse.totals(context, ["running"])["running"],
        workers=browse.workers(context),
        recent=browse.runs(context, browse.Filter(), limit=8),
    )


@routes.get("/causes/<id>")
def cause(id: str) -> str:
    context = dashboard().context
    found = lookup.cause(context, id)
    record = lookup.example(context, found)
    example = record and finding.view(context, record)
    return page(
        "cause.html",
        cause=found,
        bars=browse.histograms(context, [found], longest=24 * 60)[found.id],
        example=example,
        error=example and lookup.error_of(example, found),
        resuming=browse.is_being_resumed(context, found),
        runs=browse.runs(context, browse.Filter(cause=found.id), limit=10),
    )


@routes.get("/runs")
def runs() -> ResponseReturnValue:
    context, number = dashboard().context, _number()
    typed = {name: request.args.get(name, "").strip() for name in _FILTERS}
    found, problem, status = [], "", 200
    try:
        found = browse.runs(context, _filter(context, typed), RUNS + 1, (number - 1) * RUNS)
    except (ValueError, lookup.NoMatch, lookup.Ambiguous) as error:
        problem, status = str(error), 422
    part = _Part(found[:RUNS], number, len(found) > RUNS)
    states = (UNSUCCESSFUL, *RUN_STATES)
    return page("runs.html", runs=part, typed=typed, states=states, problem=problem), status


def _filter(context: AppContext, typed: dict[str, str]) -> browse.Filter:
    try:
        since = duration(typed["since"]) if typed["since"] else None
    except ValueError:
        raise ValueError(f"{typed['since']!r} is not an age. Use one such as 12h or 7d.") from None
    return browse.Filter(
        browse.states([typed["state"]]),
        typed["task"] and lookup.task(context, typed["task"]),
        typed["cause"] and lookup.whole_cause_id(context, typed["cause"]),
        since,
    )


@routes.get("/search")
def search() -> ResponseReturnValue:
    context, typed = dashboard().context, request.args.get("id", "")
    if not typed.strip():
        return redirect(url_for(".runs"))
    try:
        found = lookup.run_or_cause(context, typed)
    except lookup.Ambiguous as several:
        return page("matches.html", typed=typed, matches=several.matches)
    if isinstance(found, str):
        return redirect(url_for(".run", id=found))
    return redirect(url_for(".cause", id=found.id))


@routes.get("/runs/<id>")
def run(id: str) -> str:
    context = dashboard().context
    record = lookup.record(context, id)
    found = finding.view(context, record)
    steps = _worth_listing(found)
    numbers = {step.id: number for number, step in enumerate(steps, 1)}
    return page(
        "run.html",
        run=found,
        steps=steps,
        numbers=numbers,
        graph=graph.draw(found.tree, numbers),
        causes=browse.cause_ids(record),
        way=bulk.way_on(context, record)
        if found.stalled or found.state not in ("running", "succeeded", "rolled_back")
        else None,
    )


def _worth_listing(run: Run) -> list[Step]:
    """In workflow order. Of a large run, those that went wrong or are running come first."""

    def dullness(step: Step) -> tuple[bool, ...]:
        return step is not run.cause, step.outcome == "succeeded", step.state != "running"

    chosen = {step.id for step in sorted(run.steps, key=dullness)[:STEPS]}
    return [step for step in run.steps if step.id in chosen]
