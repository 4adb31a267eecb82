"""The buttons. A GET asks, with the facts of that moment, and a POST acts on what was confirmed.

Each form carries the id of its action, so a form that is sent twice acts once.
"""

from dataclasses import replace
from functools import partial
from typing import cast

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import Forbidden

from failwell.adapters.brokers import broadcasts
from failwell.core.records import ERASED, Record
from failwell.core.report import audit
from failwell.core.report.assemble import assemble
from failwell.core.report.run import Run
from failwell.core.ticket import digest, fresh
from failwell.core.undo.doubts import Evidence
from failwell.engine import finding
from failwell.engine.undo.deciding import ENDINGS
from failwell.errors import FailwellError
from failwell.operate import browse, bulk, forgetting, lookup
from failwell.operate.batch import choosing, record, steering
from failwell.operate.browse import Cause
from failwell.operate.bulk import Verb
from failwell.web import forms, jobs
from failwell.web.rendering import dashboard, may_act, page

routes = Blueprint("acting", __name__)

_ON_RUN = "/runs/<id>/<any(resume, cancel, dismiss, restore, 'roll-back', forget):slug>"
_ON_CAUSE = "/causes/<id>/<any(resume, cancel, dismiss, 'roll-back'):slug>"


def _verb(slug: str) -> Verb:
    return cast(Verb, slug.replace("-", " "))


@routes.before_request
def _only_for_those_who_act() -> None:
    if not may_act():
        raise Forbidden("You may look at runs, but not act on them.")


@routes.app_template_global()
def once_for(run: Run, slug: str) -> str:
    """It changes when somebody has acted on the run. A button with no dialog acts under it."""
    return digest(run.id, slug, str(run.history[-1:]), size=8)


@routes.app_template_global()
def why_not_terminate() -> str:
    return broadcasts.why_not(dashboard().context.app)


@routes.app_template_global()
def can_roll_back(run: Run | None) -> bool:
    found = run and run.state in ENDINGS and dashboard().context.store.load(run.id)
    return bool(found and not found.is_undoing and any(one.undo for one in found.attempts.values()))


# One run


@routes.get(_ON_RUN)
def ask_run(id: str, slug: str) -> str:
    return _ask_run(lookup.record(dashboard().context, id), slug)


def _ask_run(found: Record, slug: str, problem: str = "") -> str:
    context, assembly = dashboard().context, assemble(found)
    run, own = assembly.run, browse.cause_ids(found)
    values: dict[str, object] = {}
    if slug == "resume":
        wrong = [step for step in assembly.current if step.halts or step.failed_items]
        later = [step for step in assembly.current if step.state == "skipped"]
        values = {"way": bulk.way_on(context, found), "wrong": wrong, "later": later}
        values["is_undoing"] = found.is_undoing
    elif slug == "roll-back":
        evidence = Evidence(found, assembly)
        asked = [step for step in run.steps if not evidence.result_of(step)]
        doubts = [(step, evidence.doubt(step) or evidence.unsaved(step)) for step in asked]
        values["doubts"] = [(step, why) for step, why in doubts if why]
        done = [step for step in run.steps if evidence.result_of(step)]
        values["undone"] = [step for step in done if step.id in evidence.undoable]
    elif slug == "dismiss":
        values["causes"] = [one for one in browse.causes(context) if one.id in own]
    return _ask("acting/ask_run.html", slug, problem, run=run, **values)


def _ask(template: str, slug: str, problem: str, **values: object) -> str:
    parameters = partial(forms.parameters, dashboard().context)
    helpers = {"forms": forms, "parameters": parameters, "once": fresh(8)}
    return page(template, slug=slug, problem=problem, **helpers, **values)


@routes.post(_ON_RUN)
def on_run(id: str, slug: str) -> ResponseReturnValue:
    context = dashboard().context
    if slug == "forget":
        return _forget(id)
    found = lookup.record(context, id)
    run = assemble(found).run
    try:
        action = forms.action(_verb(slug), run.steps)
    except ValueError as error:
        return _ask_run(found, slug, str(error)), 422
    # What was found out about a lost step does not hold for an attempt that somebody made since.
    is_stale = request.form.get("seen") not in (None, once_for(run, slug))
    if is_stale and action.id not in audit.action_ids(found):
        return _ask_run(found, slug, "Somebody has acted on this run since you were asked."), 409
    receipt = bulk.apply(context, action, found.head.id)
    if receipt.result != "done":
        return _ask_run(found, slug, receipt.reason), 422
    return redirect(url_for("pages.run", id=receipt.id), 303)


def _forget(id: str) -> ResponseReturnValue:
    """By the run's whole id alone, since this has no undo."""
    context = dashboard().context
    if not (found := context.store.load(id)):
        raise finding.unknown(context, id)
    try:
        forgetting.forget(context, found)
    except FailwellError as error:
        if bulk.is_outage(error) or found.head.state == ERASED:
            raise
        return _ask_run(found, "forget", str(error)), 422
    return redirect(url_for(".erased", id=id), 303)


@routes.get("/erased/<id>")
def erased(id: str) -> ResponseReturnValue:
    context = dashboard().context
    if not any(head.state == ERASED for head in context.store.heads([id])):
        return redirect(url_for("pages.run", id=id))
    return page("acting/erased.html", id=id)


# A cause


@routes.get(_ON_CAUSE)
def ask_cause(id: str, slug: str) -> str:
    return _ask_cause(lookup.cause(dashboard().context, id), slug)


def _ask_cause(cause: Cause, slug: str, problem: str = "") -> str:
    context = dashboard().context
    return _ask(
        "acting/ask_cause.html",
        slug,
        problem,
        cause=cause,
        extent=choosing.extent(context, cause.id),
        others=choosing.others(context, cause),
        rival=steering.rival(context, cause.id),
        trial=record.TRIAL,
    )


@routes.post(_ON_CAUSE)
def on_cause(id: str, slug: str) -> ResponseReturnValue:
    context, form = dashboard().context, request.form
    try:
        action = forms.action(_verb(slug))
    except ValueError as error:
        return _ask_cause(lookup.cause(context, id), slug, str(error)), 422
    progress = redirect(url_for("jobs.job", id=action.id), 303)
    if record.read(context.store, action.id):
        return progress
    cause, until = lookup.cause(context, id), form.get("until", 0, type=int)
    confirmed = form.get("runs", 0, type=int)
    # A failure may have been on its way to the journal, with an earlier time.
    if not 0 < until < 2**53 or choosing.extent(context, cause.id, until).runs > confirmed:
        return _ask_cause(cause, slug, "The cause has changed since you were asked."), 409
    if (other := steering.rival(context, cause.id)) and other.id != action.id:
        if other.id != form.get("replace"):
            return _ask_cause(cause, slug, "Another action on this cause is under way."), 409
        steering.give_way(context, other, action)
    runs = choosing.runs_of(context, cause.id, action.verb, until)
    jobs.drivers().begin(replace(action, cause=cause.id), runs, cause)
    return progress
