"""A task's message as the journal saves it: its own bytes, headers and route."""

from base64 import b64decode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from dateutil.parser import isoparse
from kombu import serialization

from failwell.core import canvas
from failwell.core.marks import ALLOW, ON_END, UNDO
from failwell.core.ticket import HEADER

#: What a message's body carries beside the arguments.
EMBEDDED = ("callbacks", "errbacks", "chain", "chord", ON_END, ALLOW, UNDO)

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


#: Where kombu puts what SQS said of a delivery, and the only sign there of an earlier one.
_SQS, RECEIVE_COUNT = "sqs_message", "ApproximateReceiveCount"


def came_back(delivery_info: Mapping[str, Any]) -> bool:
    if _SQS in delivery_info:
        return int(delivery_info[_SQS].get("Attributes", {}).get(RECEIVE_COUNT, 1)) > 1
    return bool(delivery_info.get("redelivered"))


def is_redelivered(request: canvas.Request) -> bool:
    return came_back(request.get("delivery_info") or {}) or came_back(_whole_info(request))


def id_at_broker(request: canvas.Request) -> str | None:
    """SQS gives one, which every delivery of a message shares, and no other message has."""
    return _whole_info(request).get(_SQS, {}).get("MessageId") or None


def _whole_info(request: canvas.Request) -> Mapping[str, Any]:
    """Celery copies only four of its entries into the request."""
    return (request.get("properties") or {}).get("delivery_info") or {}


def _note_sqs_delivery(properties: dict[str, Any], received: Mapping[str, Any]) -> None:
    """Its delay is over. kombu had moved its attributes out, and has them if it fetched them."""
    for name in ("DelaySeconds", "delay_seconds"):
        properties.pop(name, None)
    for name, given in received.get("MessageAttributes", {}).items():
        own = {key: given[key] for key in ("DataType", "StringValue") if key in given}
        if binary := given.get("BinaryValue"):
            own["BinaryValue"] = b64decode(binary) if isinstance(binary, str) else binary
        properties.setdefault("message_attributes", {})[name] = own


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
        content: Content,
    ) -> "Message":
        content_type, content_encoding, body = content
        kept = {name: value for name, value in properties.items() if name not in _NOT_PROPERTIES}
        if _SQS in properties.get("delivery_info", ()):
            _note_sqs_delivery(kept, properties["delivery_info"][_SQS])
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

    def request(self, accept: set[str]) -> dict[str, Any]:
        """The request that a worker would make of it. Only accepted content is decoded."""
        args, kwargs, embed = self.parts(accept)
        return self.bare_request() | {"args": args, "kwargs": kwargs} | (embed or {})

    def parts(self, accept: set[str]) -> list[Any]:
        """Its args, its kwargs and what it embeds."""
        return list(
            serialization.loads(self.body, self.content_type, self.content_encoding, accept=accept)
        )

    def with_parts(self, parts: Iterable[object]) -> "Message":
        *_, body = serialization.dumps(tuple(parts), self.serializer)
        return replace(self, body=body.encode() if isinstance(body, str) else body)

    def in_protocol_2(self, accept: set[str]) -> "Message":
        """Protocol 1 has the headers in its body. The journal knows only one form."""
        body = serialization.loads(
            self.body, self.content_type, self.content_encoding, accept=accept
        )
        if not isinstance(body, dict):
            return self
        headers = {name: value for name, value in body.items() if name not in _NOT_HEADERS}
        embed = {name: body.get(name) for name in EMBEDDED}
        parts = body.get("args") or (), body.get("kwargs") or {}, embed
        return replace(self, headers=headers | self.headers).with_parts(parts)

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
