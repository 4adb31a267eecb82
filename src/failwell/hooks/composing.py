"""Wraps the sending of chains, groups and chords."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.canvas import Signature, group

from failwell.adapters import canvases, compat
from failwell.context import AppContext
from failwell.core import marks
from failwell.engine import eager
from failwell.engine.joining import calls
from failwell.engine.publisher import publishing
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase


def _installed_context(signature: Signature) -> AppContext | None:
    context: AppContext | None = getattr(signature.app, "failwell_context", None)
    return context if context and context.installed else None


def _mended(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def wrapper(self: Any, /, *args: Any, **options: Any) -> Any:
        context = _installed_context(self)
        if context is None or context.app.conf.task_always_eager:
            return send(self, *args, **options)
        options = canvases.given(options)
        if isinstance(self, group):
            return canvases.send_group(send, self, *args, **options)
        attempt = Attempt.current()
        if attempt and attempt.outbox.phase is Phase.BODY:
            if own := canvases.resent_step(self, attempt.id):
                return _send_in_place_of(attempt, self, own, partial(send, self, *args), options)
        return send(self, *args, **options)

    return wrapper


def _send_in_place_of(
    attempt: Attempt,
    workflow: Signature,
    own: dict[str, Any],
    send: Callable[..., Any],
    options: dict[str, Any],
) -> Any:
    """A step sends a workflow that has the step itself in it, which replaces it."""
    for mark in attempt.delivery.request.keys() & {marks.ALLOW, marks.UNDO}:
        own.setdefault(mark, attempt.delivery.request[mark])  # Celery has left these out.
    with canvases.rest_after(workflow, own) as rest, attempt.handing_on():
        result = send(**rest | options)
    attempt.body.note_replaced()
    if rest:
        attempt.live_request.update(chain=None)  # If the task returns, it must not run twice.
    return result


def _as_one_run(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def wrapper(self: Any, /, *args: Any, **options: Any) -> Any:
        context = _installed_context(self)
        if context is None or context.app.conf.task_always_eager:
            return send(self, *args, **options)
        with publishing(context, self, options):
            return send(self, *args, **options)

    return wrapper


def _as_one_eager_run(apply: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(apply)
    def wrapper(self: Any, /, *args: Any, **options: Any) -> Any:
        call = partial(apply, self, *args, **options)
        return eager.apply_canvas(self, call) if _installed_context(self) else call()

    return wrapper


def _outlasting_outages(delay: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(delay)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or (attempt := Attempt.current()) is None:
            return delay(self, *args, **kwargs)
        return calls.send_or_keep(attempt, self, args, delay)

    return wrapper


def watch_canvases() -> None:
    """No app has a hook for where a canvas begins and ends. Other apps' canvases pass through."""
    for kind in (group, compat.Chain, compat.Chord):
        kind.apply_async = _mended(kind.apply_async)
        kind.apply = _as_one_eager_run(kind.apply)
    group.apply_async = _as_one_run(group.apply_async)
    compat.Chord.run = _as_one_run(compat.Chord.run)
    Signature.delay = _outlasting_outages(Signature.delay)
