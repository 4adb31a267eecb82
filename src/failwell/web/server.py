"""Builds the Flask application, and serves it."""

import logging
import re
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import waitress  # type: ignore[import-untyped]
from celery import Celery
from flask import Flask, Request, request
from werkzeug.exceptions import Forbidden

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.errors import FailwellError
from failwell.hooks.install import install
from failwell.web import acting, guard, jobs, metrics, pages, rendering


def _build(app: Celery, check: Callable[[], None]) -> Flask:
    install(app)
    web = Flask("failwell.web")
    web.config["MAX_CONTENT_LENGTH"] = 64 * 1024
    context = AppContext.of(compat.unproxied(app))
    web.extensions["failwell"] = rendering.Dashboard(context)
    web.extensions["failwell.drivers"] = jobs.Drivers(context)
    web.before_request(check)
    web.before_request(guard.refuse_cross_site)
    web.after_request(guard.add_headers)
    rendering.set_up(web)
    for part in (pages, acting, jobs, metrics):
        web.register_blueprint(part.routes)
    return web


def wsgi_app(app: Celery, *, authorize: Callable[[Request], object]) -> Flask:
    """The dashboard, to mount in your own site.

    ``authorize`` gets every request, and lets it in by returning ``True``.
    """
    if not callable(authorize):
        raise TypeError("authorize must be a function that takes the request and returns a bool.")

    def check() -> None:
        # Nothing else will do: a redirect to a login page or a coroutine would be truthy too.
        if authorize(request) is not True:
            raise Forbidden("You are not allowed to see this dashboard. Sign in to the site first.")

    return _build(app, check)


def serve(
    app: Celery,
    host: str = "127.0.0.1",
    port: int = 5566,
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
) -> None:
    """Prints a link with the token, and serves until interrupted. Port 0 picks a free one."""
    token = secrets.token_urlsafe(24) if token is None else token.strip()
    if not re.fullmatch(r"[\w.~-]{16,}", token, re.ASCII):
        raise FailwellError(
            "The token must be at least 16 letters, digits or any of '-_.~'. "
            "Leave it out to get a random one."
        )
    host = host.strip("[]") or "127.0.0.1"
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        gate = guard.Gate(token, port, address, [host, *allowed_hosts])
        web = _build(app, gate.check)
        # Fails now if the app has no journal. One that is only down is for the pages to report.
        web.extensions["failwell"].context.store  # noqa: B018
        server = waitress.create_server(web, sockets=[listener], threads=8, ident="failwell")
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        shown = "127.0.0.1" if gate.everywhere else f"[{host}]" if ":" in host else host
        say = partial(print, flush=True)
        say(f"The failwell dashboard is at http://{shown}:{port}/?token={token}")
        if not gate.local:
            say("Other machines can reach it over plain HTTP. Put a TLS proxy in front of it.")
        say("Press Ctrl-C to stop it.")
        threading.Thread(target=web.extensions["failwell.drivers"].watch, daemon=True).start()
        with suppress(KeyboardInterrupt):
            server.run()
        web.extensions["failwell.drivers"].leave()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise FailwellError(
            f"The dashboard cannot listen on {host}:{port} ({error}). "
            "Choose another --port or --host; port 0 picks a free one."
        ) from None
