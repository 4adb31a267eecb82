"""The pages that change nothing."""

import re
from dataclasses import replace
from datetime import datetime, timezone
from urllib.parse import urlencode

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import UnprocessableEntity

from failwell.context import AppContext
from failwell.core.records import Record
from failwell.core.report import phrases
from failwell.core.search.query import Query
from failwell.core.states import RUN_STATES
from failwell.engine import finding
from failwell.engine.stalls import judging
from failwell.operate import browse, bulk, lookup, paging, search
from failwell.operate.browse import Cause, Listed
from failwell.operate.paging import Cursor, Page
from failwell.store.interface import UNSUCCESSFUL
from failwell.web import graph, searching, steps
from failwell.web.rendering import dashboard, page

routes = Blueprint("pages", __name__)

CAUSES, RUNS, STEPS = 20, 50, 100
#: A page reads this many runs to count the failed items of its causes.
_COUNTED = 40
#: In seconds. A search then answers with what it has, and its page asks for the next part.
SEARCH_TIME = 0.06
_FILTERS = ("state", "task", "cause", "since")
_KEPT = (*_FILTERS, "id", "after", "stops", "step", "items", "wrong", "undos", "busy", "steps")

routes.add_app_template_global(steps.anchor)
routes.add_app_template_global(searching.excerpt)


@routes.app_template_global()
def here(**changes: object) -> str:
    """This page's address."""
    values = {name: request.args.get(name) for name in _KEPT} | changes
    query = urlencode({name: value for name, value in values.items() if value}, errors="replace")
    return url_for(request.endpoint or "", **request.view_args or {}) + (query and f"?{query}")


@routes.app_template_global()
def now() -> datetime:
    return datetime.now(timezone.utc)


@routes.app_template_filter()
def relative(moment: datetime) -> str:
    ahead = (moment - now()).total_seconds()
    return f"in {phrases.span(ahead)}" if ahead >= 2 else phrases.ago(moment)


@routes.app_template_filter()
def without_carets(traceback: str) -> str:
    """Where lines wrap, they point at nothing."""
    return re.sub(r"\n +[~^]+(?=\n)", "", traceback)


def _cursor(name: str = "after") -> Cursor | None:
    try:
        return Cursor.parse(request.args.get(name, ""))
    except ValueError as error:
        raise UnprocessableEntity(str(error)) from None


@routes.get("/")
def causes() -> str:
    context = dashboard().context
    found = browse.causes(context)
    wrong = [cause for cause in found if not cause.expected]
    failures = paging.causes(context, wrong, _cursor(), CAUSES)
    on_purpose = [cause for cause in found if cause.expected]
    expected = paging.causes(context, on_purpose, _cursor("stops"), CAUSES // 2)
    loops = [cause for cause in failures.shown if cause.kind == "item"]
    return page(
        "causes.html",
        failures=failures,
        expected=expected,
        open_causes=len(wrong),
        bars=browse.histograms(context, [*failures.shown, *expected.shown]),
        items={one.id: lookup.failed_items(context, one, _COUNTED // len(loops)) for one in loops},
        running=browse.totals(context, ["running"])["running"],
        workers=browse.workers(context),
        recent=browse.runs(context, browse.Filter(), limit=8),
    )


@routes.get("/causes/<id>")
def cause(id: str) -> str:
    context = dashboard().context
    try:
        found = lookup.cause(context, id)
    except lookup.NoMatch:
        if not lookup.is_whole_cause_id(id):
            raise
        return page("mended.html", id=id)
    # An update keeps the example that is being read.
    record = lookup.example(context, found, request.args.get("example", ""))
    example = record and finding.view(context, record)
    return page(
        "cause.html",
        cause=found,
        bars=browse.histograms(context, [found], longest=24 * 60)[found.id],
        items=lookup.failed_items(context, found, _COUNTED) if found.kind == "item" else None,
        example=example,
        error=example and lookup.error_of(example, found),
        resuming=browse.is_being_resumed(context, found),
        runs=browse.runs(context, browse.Filter(cause=found.id), limit=10),
    )


@routes.get("/runs")
def runs() -> ResponseReturnValue:
    context, after = dashboard().context, _cursor()
    typed = {name: request.args.get(name, "").strip() for name in _FILTERS}
    found, problem = Page[Listed]([]), ""
    try:
        found = paging.runs(context, _filter(context, **typed), after, RUNS)
    except (ValueError, lookup.NoMatch, lookup.Ambiguous) as error:
        problem = str(error)
    choices = {"states": (UNSUCCESSFUL, *RUN_STATES), "tasks": sorted(lookup.tasks(context))}
    listing = page("runs.html", runs=found, typed=typed, problem=problem, **choices)
    return listing, 422 if problem else 200


def _filter(context: AppContext, state: str, task: str, cause: str, since: str) -> browse.Filter:
    if re.fullmatch(r"[\d.]+", since):
        raise ValueError(f"“Within {since}” needs a unit: {since}m, {since}h or {since}d.")
    wanted = search.filter_of(context, state, task or None, None, since or None)
    # A cause that has been mended has no runs, and is no mistake.
    if cause and not lookup.is_whole_cause_id(cause):
        cause = lookup.cause(context, cause).id
    return replace(wanted, cause=cause.lower() or None)


@routes.get("/search", endpoint="search")
def find() -> ResponseReturnValue:
    context, typed = dashboard().context, request.args.get("id", "").strip()
    if not typed:
        return redirect(url_for(".runs"))
    allowance, after = search.Allowance(SEARCH_TIME), _cursor("part") or _cursor()
    # The matches of this page's earlier parts.
    earlier = min(max(request.args.get("found", 0, type=int), 0), RUNS - 1)
    named = searching.by_id(context, "" if after else typed)
    if isinstance(only := named.only, Cause):
        return redirect(url_for(".cause", id=only.id))
    if only:
        return redirect(address_of(only))
    found, problem = Page[Listed]([]), ""
    try:
        query = Query(typed)
    except ValueError as error:
        problem = "" if named.hits else str(error)
    else:
        found = paging.matches(context, query, after, RUNS - earlier, allowance)
    total = earlier + len(found.shown)
    counts = {"earlier": earlier, "total": total, "looking": found.unfinished and total < RUNS}
    listing = page("matches.html", typed=typed, named=named, runs=found, problem=problem, **counts)
    return listing, 422 if problem else 200


@routes.app_template_global()
def address_of(hit: searching.Hit) -> str:
    if len(hit.ids) != 1 or hit.run.id in hit.ids:
        return url_for("pages.run", id=hit.run.id)
    return url_for("pages.run", id=hit.run.id, step=hit.ids[0], _anchor=steps.anchor(hit.ids[0]))


@routes.get("/runs/<id>")
def run(id: str) -> str:
    context = dashboard().context
    record = _record(context, id)
    found = finding.view(context, record)
    sought = request.args.get("step", id)
    pinned = {*request.args.getlist("open"), steps.anchor(sought)}
    undos = steps.undo_ids(record)
    sections = list(steps.sections(found, undos, request.args, pinned, STEPS))
    return page(
        "run.html",
        run=found,
        sections=sections,
        sought=sought if sought != found.id else "",
        listed={step.id for section in sections for step in section.page.shown},
        graph=graph.draw(found.tree, sought),
        undos=undos,
        due=steps.due_times(record),
        deadline=steps.deadline(record),
        causes=browse.cause_ids(record),
        way=bulk.way_on(context, record)
        if found.stalled or found.state not in ("running", "succeeded", "rolled_back")
        else None,
    )


def _record(context: AppContext, typed: str) -> Record:
    sure = len(typed.strip()) >= searching.SURE_FROM
    record = (lookup.record if sure else finding.require)(context, typed)
    if judging.without_workers(context, record):
        return finding.require(context, record.head.id)
    return record
