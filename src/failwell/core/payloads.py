"""The one codec for users' data in the journal and the spool.

The stores and the spool take what it gives as opaque bytes, and nothing else looks inside them. So
a change to how that data is held, such as compression or encryption, is made here alone.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from amqp import serialization as amqp
from celery.backends.base import Backend
from kombu import serialization
from kombu.utils import json as kombu_json

from failwell.core import canvas
from failwell.core.canvas import Sig
from failwell.core.message import Message
from failwell.core.records import dump
from failwell.core.ticket import HEADER

_encode = kombu_json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# A saved message has no place for more, so what a first-format reader must not publish as it
# stands is set aside under the ticket's header, which that reader overwrites.
_ASIDE = {"headers": ("compression",), "properties": ("expiration", "user_id")}

#: Names an item of a loop.
ItemKey = str | int


class SavedEnding(TypedDict):
    """The parts of an ``Ending`` that outlive its process."""

    step: Literal["failed", "lost", "stopped", "cancelled"]
    state: str
    traceback: str | None
    store_own: bool
    returnable: bool
    #: As Celery stores an exception.
    error: dict[str, object]


class SavedJoin(TypedDict):
    """What a failed chord had collected."""

    group: str
    size: int
    #: The header's ``as_tuple()``, where the backend needs its shape.
    header: Sequence[object] | None
    #: The id, position and result of each member that succeeded.
    parts: Sequence[tuple[str, int | None, object]]


@dataclass(frozen=True)
class Payloads:
    """An app's is ``AppContext.payloads``.

    Encoding raises kombu's ``EncodeError`` for what the serializer cannot hold. Decoding raises its
    ``ContentDisallowed`` for a format that the app does not accept, and anything for damaged data.
    """

    #: The content types that the app accepts.
    accept: set[str]

    def encode_message(self, message: Message) -> bytes:
        return _pack(message)

    def decode_message(self, data: bytes) -> Message:
        """Its body stays as it was sent."""
        return _unpack(data)

    def encode_value(self, value: object, serializer: str) -> bytes:
        """A step's result, in the format of the messages that would have carried it on."""
        return _pack_value(value, serializer)

    def decode_value(self, data: bytes) -> object:
        return _unpack_value(data, self.accept)

    def encode_retry(self, call: Sequence[object], serializer: str) -> bytes:
        """The args, kwargs and options of a retry that could not be sent."""
        return _pack_value(call, serializer)

    def decode_retry(self, data: bytes) -> list[object]:
        return list(_unpack_value(data, self.accept))

    def encode_ending(self, ending: SavedEnding) -> bytes:
        return dump(ending).encode()

    def decode_ending(self, data: bytes) -> SavedEnding:
        ending: SavedEnding = json.loads(data)
        return ending

    def encode_join(self, join: SavedJoin, backend: Backend) -> bytes:
        return _pack_value(join, backend.serializer)

    def decode_join(self, data: bytes, backend: Backend) -> SavedJoin:
        join: SavedJoin = _unpack_value(data, self.accept | {backend.content_type})
        return join

    def encode_results(self, results: Mapping[str, object], backend: Backend) -> bytes:
        """A run's final results, by the ids of their steps."""
        return _pack_value(results, backend.serializer)

    def decode_results(self, data: bytes, backend: Backend) -> dict[str, object]:
        return dict(_unpack_value(data, self.accept | {backend.content_type}))

    def encode_handler(self, signature: Sig, serializer: str) -> str:
        """Text, since an ``on_end`` handler is kept in a field of its run."""
        return base64.b64encode(_pack_value(signature, serializer)).decode()

    def decode_handler(self, text: str) -> Sig:
        signature: Sig = _unpack_value(base64.b64decode(text), self.accept)
        return signature

    def encode_checkpoints(self, done: Mapping[str, list[ItemKey]]) -> bytes:
        """The items that are done, by the names of their loops."""
        return dump(done).encode()

    def decode_checkpoints(self, data: bytes) -> dict[str, list[ItemKey]]:
        done: dict[str, list[ItemKey]] = json.loads(data)
        return done


def _pack(message: Message) -> bytes:
    """A line of JSON with the headers, properties and route, and then the body."""
    tables = {"headers": dict(message.headers), "properties": dict(message.properties)}
    aside: dict[str, object] = {
        part: moved
        for part, table in tables.items()
        if (moved := {name: table.pop(name) for name in _ASIDE[part] if name in table})
    }
    if aside:
        tables["headers"][HEADER] = aside
    route = (message.exchange, message.routing_key, message.content_type, message.content_encoding)
    head = [*tables.values(), *route]
    with suppress(TypeError, ValueError, RecursionError):
        text: str = _encode(head)
        if '"__type__"' not in text:  # It marks kombu's types, but a user's table may have it.
            return text.encode() + b"\n" + message.body
    _take_odd(tables["properties"])
    if odd := _take_odd(tables["headers"]):
        table = base64.b64encode(amqp.dumps("F", [odd])).decode()
        tables["headers"][HEADER] = aside | {"table": table}
    return str(_encode(head)).encode() + b"\n" + message.body


def _unpack(data: bytes) -> Message:
    head, _, body = data.partition(b"\n")
    headers, properties, exchange, routing_key, content_type, encoding = kombu_json.loads(head)
    aside = headers.pop(HEADER, {})
    headers |= aside.get("headers", {})
    properties |= aside.get("properties", {})
    if "table" in aside:
        [odd], _ = amqp.loads("F", base64.b64decode(aside["table"]), 0)
        headers |= odd
    return Message(headers, properties, exchange, routing_key, content_type, encoding, body)


def _pack_value(value: object, serializer: str) -> bytes:
    """As a message with no headers, so that it names its own format."""
    return _pack(Message.of({}, {}, {}, serialization.dumps(value, serializer)))


def _unpack_value(data: bytes, accept: set[str]) -> Any:
    saved = _unpack(data)
    return serialization.loads(
        saved.body, saved.content_type, saved.content_encoding, accept=accept
    )


def _take_odd(table: dict[str, object]) -> dict[str, object]:
    """Takes out what JSON cannot hold. Returns those entries that RabbitMQ can carry."""
    odd = {}
    for name, value in list(table.items()):
        entry, read = {name: value}, None
        with suppress(Exception):
            read = kombu_json.loads(_encode(entry))
            if read == canvas.plain_copy(entry):
                continue
        with suppress(Exception):
            amqp.dumps("F", [entry])
            odd[name] = value
        if read is None or name in odd:
            del table[name]
    return odd
