"""Puts a ticket on every message that an installed app sends."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery import canvas as celery_canvas
from kombu.messaging import Producer

from failwell import points
from failwell.adapters import compat
from failwell.adapters.brokers import broker_on
from failwell.adapters.brokers.recording import Preview, Recorder
from failwell.adapters.journal import HOW_TO_TURN_ON
from failwell.context import AppContext, logger
from failwell.core import marks
from failwell.core import ticket as tickets
from failwell.engine import eager
from failwell.engine.containment import Contained
from failwell.engine.publisher import publishing
from failwell.engine.sending import Outgoing, Sender, sender_for
from failwell.engine.start.starter import Starter

_MARKS = (marks.ON_END, marks.ALLOW)


def with_tickets(context: AppContext, send: Callable[..., Any]) -> Callable[..., Any]:
    default_serializer = context.app.conf.task_serializer

    def send_task_message(producer: Producer, name: str, message: Any, **options: Any) -> Any:
        if (options.get("serializer") or default_serializer) == "msgpack":
            message = message._replace(body=_as_plain_dicts(message.body))
        headers, _, body, _ = message
        # Protocol 1 has it all in the body.
        fields, embed = (body, body) if isinstance(body, dict) else (headers, body[2])
        if own := options.get("headers"):
            # A retry copies the request's headers.
            options["headers"] = {
                k: v for k, v in own.items() if k not in (tickets.HEADER, *_MARKS)
            }
        for mark in _MARKS:
            if mark in options:
                embed[mark] = options.pop(mark)
        sender, ticket = sender_for(context), None
        if type(sender) is Starter and not sender.released:
            held = _outgoing(name, message, Preview(context.app, message, options))
            return sender.hold(held, lambda to: send_task_message(to, name, message, **options))
        # A run's first message has no sender whose close could save it.
        recorder = None if type(sender) is Sender else Recorder(producer)
        with Contained("give a ticket to", name, fields["id"]):
            points.reach("before ticketing")
            if marks.ON_END in embed and context.journal is None:
                logger.warning(
                    "on_end needs a journal, so its handler will not run. %s", HOW_TO_TURN_ON
                )
            outgoing = _outgoing(name, message, recorder)
            own = sender.ticket_for(outgoing)
            if options.get("argsrepr") is not None or options.get("kwargsrepr") is not None:
                own = own._replace(flags=own.flags + tickets.OWN_REPR)
            if type(sender) is not Sender and not broker_on(producer.connection).needs_declare(
                options
            ):
                options.setdefault("declare", [])
            headers[tickets.HEADER], ticket = own.header(context.namespace, outgoing.id), own
        answer = send(recorder or producer, name, message, **options)
        if ticket is None:
            sender.lose_track(str(fields["id"]))
            return answer
        with Contained("record the sending of", name, outgoing.id):
            try:
                points.reach("after publishing")
                sender.sent(ticket, outgoing)
            except Exception:
                sender.lose_track(outgoing.id)
                raise
        return answer

    return send_task_message


def _outgoing(name: str, message: Any, recorder: Recorder | None) -> Outgoing:
    headers, _, body, _ = message
    if isinstance(body, dict):
        return Outgoing(str(body["id"]), name, body, body, body, recorder)
    call = {"task": name, "args": body[0], "kwargs": body[1]}
    return Outgoing(str(headers["id"]), name, headers, body[2], call, recorder)


def _as_plain_dicts(value: Any) -> Any:
    """msgpack takes a group's ``len`` for its number of keys, and writes what nobody can read."""
    if isinstance(value, dict):
        return {key: _as_plain_dicts(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_plain_dicts, value))
    return value


def _installed_context(signature: celery_canvas.Signature) -> AppContext | None:
    context: AppContext | None = getattr(signature.app, "failwell_context", None)
    return context if context and context.installed else None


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


def watch_canvases() -> None:
    """No app has a hook for where a canvas begins and ends. Other apps' canvases pass through."""
    group = celery_canvas.group
    group.apply_async = _as_one_run(group.apply_async)
    compat.Chord.run = _as_one_run(compat.Chord.run)
    for kind in (group, compat.Chain, compat.Chord):
        kind.apply = _as_one_eager_run(kind.apply)
