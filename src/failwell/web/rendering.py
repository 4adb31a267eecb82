"""What every page shares: the app's context, the templates' helpers and the error pages."""

import re
from typing import NamedTuple

from celery.exceptions import ImproperlyConfigured
from flask import Flask, Response, current_app, make_response, render_template, request
from jinja2 import StrictUndefined
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

from failwell.context import AppContext
from failwell.core.redaction.redact import Redactor, one_line, shorten
from failwell.core.report import phrases
from failwell.errors import FailwellError, JournalTooNew, JournalUnavailable
from failwell.operate import bulk

#: In the WSGI environment: this visitor may not act, so the pages offer no buttons.
READ_ONLY = "failwell.read_only"

#: The library's messages name Python's arguments.
_AS_CONTROLS = {
    "Pass rerun_lost=True": "Tick “Run lost steps again”",
    "Pass rerun_expired=True": "Tick “Run expired steps”",
    "pass rerun_lost=True": "tick “Run lost steps again”",
    "pass done={id: value}": "give its result by hand",
    "done={id: value}": "give its result by hand",
    "pass done={id: result} or not_done=[id]": "say so when you roll this run back",
    "pass done={id: result}": "give its result",
    "pass not_done=[id]": "say so when you roll this run back",
}


class Dashboard(NamedTuple):
    context: AppContext


def dashboard() -> Dashboard:
    found: Dashboard = current_app.extensions["failwell"]
    return found


def page(template: str, **values: object) -> str:
    return render_template(template, namespace=dashboard().context.namespace, **values)


def may_act() -> bool:
    return not request.environ.get(READ_ONLY)


def reworded(message: object) -> str:
    text = one_line(message)
    for argument, control in _AS_CONTROLS.items():
        text = text.replace(argument, control)
    return re.sub(r"write \S+:=JSON", "tick “Read new values as JSON”", text)


def _printable(value: object) -> object:
    """Escaping stops HTML. This stops control characters, and those that UTF-8 cannot carry."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return phrases.lines(value)
    return value


def set_up(web: Flask) -> None:
    web.jinja_options = {
        "finalize": _printable,
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    helpers = (phrases.ago, phrases.kind, phrases.short_id, phrases.span, phrases.own_frames)
    web.jinja_env.filters.update({helper.__name__: helper for helper in helpers})
    web.jinja_env.filters.update(shorten=shorten, reworded=reworded)
    web.jinja_env.filters.update(counted=phrases.count, number="{:,}".format)
    web.jinja_env.globals.update(took=phrases.took, may_act=may_act)
    web.register_error_handler(HTTPException, _http_error)
    web.register_error_handler(Exception, _error)


def _error_page(status: int, title: str, message: object) -> Response:
    if status == 503:  # A driver's own words may quote a URL.
        message = Redactor().scrub(str(message))
    if request.endpoint == "metrics.metrics":
        return Response(f"{one_line(message)}\n", status, mimetype="text/plain")
    # Whoever is turned away learns nothing about the app, and cannot load the style sheet.
    template = "closed.html" if status in (400, 401, 403) else "error.html"
    values = {"title": title, "message": reworded(message), "namespace": ""}
    return make_response(render_template(template, **values), status)


def _http_error(error: HTTPException) -> Response:
    response = _error_page(error.code or 500, error.name, error.description)
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response


def _error(error: Exception) -> Response:
    if isinstance(error, ImproperlyConfigured):
        return _error_page(500, "A setting is wrong", error)
    if isinstance(error, JournalUnavailable):
        journal = dashboard().context.journal
        if journal is None or isinstance(error, JournalTooNew):
            return _error_page(503, "There is no journal to read", error)
        message = f"{journal.location.label} does not answer ({error}). Reload when it is back."
        return _error_page(503, "The journal is unreachable", message)
    if bulk.is_outage(error):
        return _error_page(503, "A server is unreachable", error)
    if isinstance(error, FailwellError) and isinstance(error, LookupError):
        return _error_page(404, "Nothing has that id", error)
    raise error
