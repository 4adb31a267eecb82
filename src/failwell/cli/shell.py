"""What every command needs: the app, errors on one line, and the exit codes."""

import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from typing import TypeVar

import click
from celery import Celery
from celery.app.utils import find_app
from celery.exceptions import ImproperlyConfigured

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core.redaction.redact import one_line
from failwell.errors import FailwellError, JournalTooNew, JournalUnavailable
from failwell.operate import bulk

T = TypeVar("T")

REFUSED, USAGE, NOT_FOUND, UNREACHABLE, INTERRUPTED = 1, 2, 3, 4, 130

#: The library's messages name Python's arguments.
_AS_OPTIONS = {
    "rerun_lost=True": "--rerun-lost",
    "rerun_expired=True": "--rerun-expired",
    "not_done=[id]": "--not-done STEP",
    "done={id: result}": "--done STEP=VALUE",
    "done={id: value}": "--done STEP=VALUE",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Problem(click.ClickException):
    def __init__(self, message: object, code: int) -> None:
        super().__init__(reworded(message))
        vars(self)["exit_code"] = code  # Some releases of click type it as a class variable.


def reworded(message: object) -> str:
    text = one_line(message)
    for argument, option in _AS_OPTIONS.items():
        text = text.replace(argument, option)
    return text


def parsed(parse: Callable[[T], object], hint: str = "") -> Callable[..., object]:
    """An option's callback, from a function that raises ``ValueError``."""

    def callback(ctx: click.Context, parameter: click.Parameter, value: T | None) -> object:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            problem = f"{value!r} is not {hint}." if hint else error
            raise Problem(f"{parameter.opts[0]}: {problem}", USAGE) from None

    return callback


def confirm() -> None:
    try:
        agreed = click.confirm("Go on?", err=True)
    except click.Abort:
        click.echo(err=True)
        raise Problem("Nothing was changed. Pass --yes to go on unasked.", REFUSED) from None
    if not agreed:
        raise Problem("Nothing was changed.", REFUSED)


def _app_name() -> object:
    ctx = click.get_current_context()
    return ctx.params.get("app") or ctx.find_root().params.get("app")


def command_line(*words: str) -> str:
    """A command to type next, begun as this one was."""
    root, app = click.get_current_context().find_root(), _app_name()
    if isinstance(app, Celery):  # Before 5.5, Celery keeps only what the name has led to.
        app = root.command.make_parser(root).parse_args(sys.argv[1:])[0].get("app")
    before = ["--workdir", str(root.params["workdir"])] if root.params.get("workdir") else []
    before += ["-A", app] if isinstance(app, str) else []
    start = ["celery", *before, "failwell"] if _under_celery() else ["failwell", *before]
    return one_line(shlex.join([*start, *words]))


def _under_celery() -> bool:
    return hasattr(click.get_current_context().obj, "app")


def _find_app() -> Celery:
    ctx, name = click.get_current_context(), _app_name()
    if _under_celery() and not ctx.params.get("app"):
        # Without any of these Celery makes up an app, whose broker is a guess.
        given = ("app", "broker", "result_backend", "config", "loader")
        if any(map(ctx.find_root().params.get, given)) or ctx.obj.app.main != "default":
            return compat.unproxied(ctx.obj.app)
    if not isinstance(name, str) or not name.strip():
        example = "celery -A proj failwell" if _under_celery() else "failwell -A proj"
        raise Problem(f"Name your Celery app, as in: {example} {ctx.info_name}", USAGE)
    try:
        app = find_app(name.strip())
    except Exception as error:
        raise Problem(
            f"Cannot load the app {name!r} ({type(error).__name__}: {error}). Give -A the module "
            "that creates it, and run this from your project's folder.",
            USAGE,
        ) from None
    if not isinstance(app, Celery):
        raise Problem(f"{name!r} is not a Celery app. Give -A the module that creates it.", USAGE)
    return compat.unproxied(app)


def _load_context() -> AppContext:
    # Whatever the user's modules print must not end up in our JSON.
    with redirect_stdout(sys.stderr):
        app = _find_app()
        try:
            # This also sets Django up.
            app.loader.import_default_modules()
        except Exception as error:
            problem = f"Could not import the app's tasks ({type(error).__name__}: {error})."
            click.echo(f"Warning: {one_line(problem)}", err=True)
    return AppContext.of(app)


def _as_problem(context: AppContext, error: Exception) -> Problem:
    if isinstance(error, JournalUnavailable):
        if context.journal is None or isinstance(error, JournalTooNew):
            return Problem(error, UNREACHABLE)
        where = context.journal.location.label
        fix = "Start its server, or correct its URL."
        return Problem(f"The journal at {where} is unreachable ({error}). {fix}", UNREACHABLE)
    if isinstance(error, ImproperlyConfigured):
        return Problem(error, USAGE)
    message = error if isinstance(error, FailwellError) else f"{type(error).__name__}: {error}"
    if bulk.is_outage(error):
        lead = "" if isinstance(error, FailwellError) else "A server is unreachable. "
        return Problem(f"{lead}{message}", UNREACHABLE)
    unknown = isinstance(error, FailwellError) and isinstance(error, LookupError)
    return Problem(message, NOT_FOUND if unknown else REFUSED)


def with_context(command: Callable[..., None]) -> Callable[..., None]:
    """Passes the app's context first. ``-A`` is also accepted after the command's name."""

    @click.option("-A", "--app", hidden=True, allow_from_autoenv=False)
    @wraps(command)
    def run(app: str | None, **options: object) -> None:
        context = _load_context()
        try:
            command(context, **options)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            raise _as_problem(context, error) from error

    return run
