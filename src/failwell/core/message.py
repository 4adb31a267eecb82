"""A task's message as the journal saves it: its own bytes, headers and route."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from amqp import serialization as amqp
from dateutil.parser import isoparse
from kombu import serialization
from kombu.utils import json

from failwell.core import canvas
from failwell.core.marks import ALLOW, ON_END
from failwell.core.ticket import HEADER

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

#: What a message's body carries beside the arguments.
EMBEDDED = ("callbacks", "errbacks", "chain", "chord", ON_END, ALLOW)

# What a broker adds on the way, or what would be wrong on a second publish.
_NOT_HEADERS = {HEADER, "redelivered", "x-death", "x-delivery-count", "x-acquired-count"}
_NOT_HEADERS |= {
    f"x-{which}-death-{what}"
    for which in ("first", "last")
    for what in ("exchange", "queue", "reason")
}
# What a worker adds to the headers to make a request.
_NOT_HEADERS |= {"properties", "reply_to", "correlation_id", "hostname", "delivery_info"}
_NOT_HEADERS |= {"args", "kwargs", "is_eager", "loglevel", "logfile", *EMBEDDED}
# What belongs to one delivery, or is saved in a place of its own.
_NOT_PROPERTIES = {"delivery_info", "delivery_tag", "body_encoding"}
_NOT_PROPERTIES |= {"application_headers", "content_type", "content_encoding"}

# A saved message has no place for more, so what a first-format reader must not publish as it
# stands is set aside under the ticket's header, which that reader overwrites.
_ASIDE = {"headers": ("compression",), "properties": ("expiration", "user_id")}


def moment(text: object) -> float | None:
    """Unix time from an ``eta`` or ``expires`` header."""
    if not text:
        return None
    try:
        when = text if isinstance(text, datetime) else isoparse(str(text))
        return (when if when.tzinfo else when.replace(tzinfo=timezone.utc)).timestamp()
    except (ValueError, OverflowError):
        return None


#: A message's content type, encoding and body.
Content = tuple[str, str, bytes | str]


def is_redelivered(request: canvas.Request) -> bool:
    return bool((request.get("delivery_info") or {}).get("redelivered"))


@dataclass
class Message:
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str
    content_type: str
    content_encoding: str
    body: bytes

    @classmethod
    def of(
        cls,
        headers: Mapping[str, Any],
        properties: Mapping[str, Any],
        route: Mapping[str, Any],
        content: tuple[str, str, Any],
    ) -> "Message":
        content_type, content_encoding, body = content
        kept = {name: value for name, value in properties.items() if name not in _NOT_PROPERTIES}
        lifetime = kept.pop("expiration", None)
        if lifetime is not None and not headers.get("expires"):
            # A sender gives it in seconds, and the broker carries it as text, in milliseconds.
            kept["expiration"] = lifetime if isinstance(lifetime, str) else f"{lifetime * 1000:.0f}"
        exchange = route.get("exchange")
        return cls(
            {name: value for name, value in headers.items() if name not in _NOT_HEADERS},
            kept,
            getattr(exchange, "name", exchange) or "",
            route.get("routing_key") or "",
            content_type,
            content_encoding,
            body.encode() if isinstance(body, str) else bytes(body),
        )

    def pack(self) -> bytes:
        tables = {"headers": dict(self.headers), "properties": dict(self.properties)}
        aside: dict[str, Any] = {
            part: moved
            for part, table in tables.items()
            if (moved := {name: table.pop(name) for name in _ASIDE[part] if name in table})
        }
        if aside:
            tables["headers"][HEADER] = aside
        route = (self.exchange, self.routing_key, self.content_type, self.content_encoding)
        head = [*tables.values(), *route]
        with suppress(TypeError, ValueError, RecursionError):
            text: str = _encode(head)
            if '"__type__"' not in text:  # It marks kombu's types, but a user's table may have it.
                return text.encode() + b"\n" + self.body
        _take_odd(tables["properties"])
        if odd := _take_odd(tables["headers"]):
            table = base64.b64encode(amqp.dumps("F", [odd])).decode()
            tables["headers"][HEADER] = aside | {"table": table}
        return str(_encode(head)).encode() + b"\n" + self.body

    @classmethod
    def unpack(cls, data: bytes) -> "Message":
        head, _, body = data.partition(b"\n")
        headers, properties, exchange, routing_key, content_type, encoding = json.loads(head)
        aside = headers.pop(HEADER, {})
        headers |= aside.get("headers", {})
        properties |= aside.get("properties", {})
        if "table" in aside:
            [odd], _ = amqp.loads("F", base64.b64decode(aside["table"]), 0)
            headers |= odd
        return cls(headers, properties, exchange, routing_key, content_type, encoding, body)

    def request(self, accept: set[str]) -> dict[str, Any]:
        """The request that a worker would make of it. Only accepted content is decoded."""
        args, kwargs, embed = serialization.loads(
            self.body, self.content_type, self.content_encoding, accept=accept
        )
        return self.bare_request() | {"args": args, "kwargs": kwargs} | (embed or {})

    def bare_request(self) -> dict[str, Any]:
        """As much of the request as needs no decoding."""
        route = {"exchange": self.exchange, "routing_key": self.routing_key}
        return {
            **self.headers,
            "args": (),
            "kwargs": {},
            "properties": self.properties,
            "reply_to": self.properties.get("reply_to"),
            "correlation_id": self.properties.get("correlation_id"),
            "delivery_info": {**route, "priority": self.properties.get("priority")},
        }

    @property
    def content(self) -> Content:
        return self.content_type, self.content_encoding, self.body

    @property
    def serializer(self) -> str:
        return str(serialization.registry.type_to_name[self.content_type])


def pack_value(value: Any, serializer: str) -> bytes:
    """Any value that a message could carry, in that message's own format."""
    content_type, encoding, body = serialization.dumps(value, serializer)
    return Message.of({}, {}, {}, (content_type, encoding, body)).pack()


def unpack_value(data: bytes, accept: set[str]) -> Any:
    saved = Message.unpack(data)
    return serialization.loads(
        saved.body, saved.content_type, saved.content_encoding, accept=accept
    )


def _take_odd(table: dict[str, Any]) -> dict[str, Any]:
    """Takes out what JSON cannot hold. Returns those entries that RabbitMQ can carry."""
    odd = {}
    for name, value in list(table.items()):
        entry, read = {name: value}, None
        with suppress(Exception):
            read = json.loads(_encode(entry))
            if read == canvas.plain_copy(entry):
                continue
        with suppress(Exception):
            amqp.dumps("F", [entry])
            odd[name] = value
        if read is None or name in odd:
            del table[name]
    return odd
