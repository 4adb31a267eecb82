"""Puts a ticket on every message that an installed app sends."""

from collections.abc import Callable
from typing import Any

from kombu.messaging import Producer
from kombu.serialization import registry

from failwell import points
from failwell.adapters.brokers import broker_on
from failwell.adapters.brokers.recording import Preview, Recorder
from failwell.adapters.journal import HOW_TO_TURN_ON
from failwell.context import AppContext, logger
from failwell.core import marks, outline
from failwell.core import ticket as tickets
from failwell.engine.containment import Contained
from failwell.engine.sending import Outgoing, Sender, sender_for
from failwell.engine.start.starter import Starter

_MARKS = (marks.ON_END, marks.ALLOW, marks.UNDO)
_OURS = (tickets.HEADER, outline.HEADER, marks.NOTES, *_MARKS)
_TOO_LARGE = (
    "Task %s[%s] fits the broker's size limit only without failwell's headers, so its report may "
    "have gaps, and it may not be resumable. Give it smaller arguments."
)


def with_tickets(context: AppContext, send: Callable[..., Any]) -> Callable[..., Any]:
    default_serializer = context.app.conf.task_serializer
    # Workers are taken to read these.
    usual = {"json", default_serializer} & {"json", *map(registry.type_to_name.get, context.accept)}

    def send_task_message(producer: Producer, name: str, message: Any, **options: Any) -> Any:
        serializer = options.get("serializer") or default_serializer
        if serializer == "msgpack":
            message = message._replace(body=_as_plain_dicts(message.body))
        headers, _, body, _ = message
        # Protocol 1 has it all in the body.
        fields, embed = (body, body) if isinstance(body, dict) else (headers, body[2])
        if own := options.get("headers"):
            # A retry copies the request's headers.
            options["headers"] = {k: v for k, v in own.items() if k not in _OURS}
        for mark in options.keys() & _MARKS:
            embed[mark] = options.pop(mark)
        if serializer not in usual:
            _add_outline(name, message, serializer)
        sender, ticket = sender_for(context), None
        if type(sender) is Starter and not sender.released:
            held = _outgoing(name, message, Preview(context.app, message, options))
            return sender.hold(held, lambda to: send_task_message(to, name, message, **options))
        # A run's first message has no sender whose close could save it.
        recorder = None if type(sender) is Sender else Recorder(producer)
        with Contained("give a ticket to", name, fields["id"]):
            points.reach("before ticketing")
            outgoing = _outgoing(name, message, recorder)
            own = _prepare(sender, producer, outgoing, options)
            headers[tickets.HEADER], ticket = own.header(context.namespace, outgoing.id), own
        try:
            answer = send(recorder or producer, name, message, **options)
        except Exception as error:
            # A start has recorded its steps, and would not know this one without its ticket.
            if type(sender) is Starter or not _make_room(producer, headers, error):
                raise
            embed.pop(marks.NOTES, None)
            answer, ticket = send(producer, name, message, **options), None
            logger.warning(_TOO_LARGE, name, fields["id"])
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


def _prepare(
    sender: Sender, producer: Producer, outgoing: Outgoing, options: dict[str, Any]
) -> tickets.Ticket:
    """Gives a message's ticket, and changes the options that turn on its sender."""
    if marks.ON_END in outgoing.embed and sender.context.journal is None:
        logger.warning("on_end needs a journal, so its handler will not run. %s", HOW_TO_TURN_ON)
    own = sender.ticket_for(outgoing)
    if options.get("argsrepr") is not None or options.get("kwargsrepr") is not None:
        own = own._replace(flags=own.flags + tickets.OWN_REPR)
    if type(sender) is not Sender:
        broker = broker_on(producer.connection)
        if not broker.needs_declare(options):
            options.setdefault("declare", [])
        if own.resumed:
            options |= broker.options_after_resume(options, own.resumed)
    return own


def _make_room(producer: Producer, headers: dict[str, Any], error: Exception) -> bool:
    """Takes our headers off a message that was refused for its size. False if that is no help."""
    if not broker_on(producer.connection).is_too_large(error):
        return False
    headers.pop(outline.HEADER, None)
    return bool(headers.pop(tickets.HEADER, None))


def _add_outline(name: str, message: Any, serializer: str) -> None:
    headers, _, body, _ = message
    if not isinstance(body, dict):
        with Contained("outline what follows", name, headers["id"]):
            headers.update(outline.header_for(body[2], serializer))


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
