"""The buttons: resume, cancel and dismiss, for a run or a whole cause."""

from dataclasses import replace

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import UnprocessableEntity

from failwell.engine.resume.choice import Options
from failwell.operate import browse, bulk, lookup
from failwell.operate.bulk import Action, Verb
from failwell.web import pages
from failwell.web.rendering import dashboard, page

routes = Blueprint("acting", __name__)

_VERB = "<any(resume, cancel, dismiss):verb>"
#: In seconds. A job that is this quick shows its result without a progress page first.
_QUICK = 0.15


def _action(verb: Verb) -> Action:
    form = request.form
    options = Options(bool(form.get("rerun_lost")), bool(form.get("rerun_expired")))
    try:
        rate = bulk.rate(typed) if (typed := form.get("rate", "").strip()) else None
    except ValueError as error:
        raise UnprocessableEntity(f"{error} Nothing was changed.") from None
    by = request.remote_user or ""
    return Action(verb, options, terminate=bool(form.get("terminate")), rate=rate, by=by)


@routes.post(f"/runs/<id>/{_VERB}")
def on_run(id: str, verb: Verb) -> ResponseReturnValue:
    context = dashboard().context
    receipt = bulk.apply(context, _action(verb), lookup.run_id(context, id))
    if receipt.result != "done":
        return pages.run(receipt.id, refusal=receipt.reason), 409
    return redirect(url_for("pages.run", id=receipt.id, did=verb), 303)


@routes.post(f"/causes/<id>/{_VERB}")
def on_cause(id: str, verb: Verb) -> ResponseReturnValue:
    context, jobs = dashboard()
    action, cause = _action(verb), lookup.cause(context, id)
    started = jobs.start(context, replace(action, cause=cause.id), cause)
    started.finished.wait(_QUICK)
    return redirect(url_for(".job", id=started.id, cause=cause.id), 303)


@routes.get("/causes/<cause>/jobs/<id>")
def job(cause: str, id: str) -> str:
    context, jobs = dashboard()
    if found := jobs.get(id):
        # Read first, so that a page which says that it has finished has the final numbers.
        return page("job.html", finished=found.finished.is_set(), job=found)
    # Another process of the site has it, or had it. The journal still tells how the cause is doing.
    left = next((one for one in browse.causes(context) if one.id == cause), None)
    return page("job_elsewhere.html", cause=left)


@routes.post("/causes/<cause>/jobs/<id>/stop")
def stop(cause: str, id: str) -> ResponseReturnValue:
    if found := dashboard().jobs.get(id):
        found.stop.set()
        found.finished.wait(_QUICK)
    return redirect(url_for(".job", id=id, cause=cause), 303)
