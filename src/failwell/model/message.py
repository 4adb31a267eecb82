"""A task's message as the journal saves it: its own bytes, headers and route."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from dateutil.parser import isoparse
from kombu import serialization
from kombu.utils import json

from failwell.model import canvas
from failwell.model.marks import ALLOW, ON_END
from failwell.model.ticket import HEADER

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

#: What a message's body carries beside the arguments.
EMBEDDED = ("callbacks", "errbacks", "chain", "chord", ON_END, ALLOW)

# What a broker adds on the way, or what would be wrong on a second publish.
_NOT_HEADERS = {HEADER, "compression", "redelivered", "x-death", "x-delivery-count"}
# What a worker adds to the headers to make a request.
_NOT_HEADERS |= {"properties", "reply_to", "correlation_id", "hostname", "delivery_info"}
_NOT_HEADERS |= {"args", "kwargs", "is_eager", "loglevel", "logfile", *EMBEDDED}
_PROPERTIES = (
    "correlation_id",
    "reply_to",
    "priority",
    "delivery_mode",
    "message_id",
    "type",
    "app_id",
)


def moment(text: object) -> float | None:
    """Unix time from an ``eta`` or ``expires`` header."""
    if not text:
        return None
    try:
        when = text if isinstance(text, datetime) else isoparse(str(text))
        return (when if when.tzinfo else when.replace(tzinfo=timezone.utc)).timestamp()
    except (ValueError, OverflowError):
        return None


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
        return cls(
            {name: value for name, value in headers.items() if name not in _NOT_HEADERS},
            {name: properties[name] for name in _PROPERTIES if properties.get(name) is not None},
            route.get("exchange") or "",
            route.get("routing_key") or "",
            content_type,
            content_encoding,
            body.encode() if isinstance(body, str) else bytes(body),
        )

    def pack(self) -> bytes:
        *head, body = vars(self).values()
        return _encode(head).encode() + b"\n" + body  # type: ignore[no-any-return]

    @classmethod
    def unpack(cls, data: bytes) -> "Message":
        head, _, body = data.partition(b"\n")
        headers, properties, exchange, routing_key, content_type, encoding = json.loads(head)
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
            "reply_to": self.properties.get("reply_to"),
            "correlation_id": self.properties.get("correlation_id"),
            "delivery_info": {**route, "priority": self.properties.get("priority")},
        }

    def outline(self, request: Mapping[str, Any], keep_later: bool) -> "Message":
        """The message without its own arguments; unless ``keep_later``, without any step's.

        That is enough to end a workflow, but not to run the step again.
        """
        embed = {key: _plain_copy(request.get(key)) for key in EMBEDDED}
        signature: Any
        for signature in () if keep_later else canvas.embedded(embed):
            signature["args"] = ()
            if signature.get("subtask_type") not in canvas.COMPOSITE:
                signature["kwargs"] = {}
        headers = self.headers | {"argsrepr": "", "kwargsrepr": ""}
        *_, body = serialization.dumps(((), {}, embed), self.serializer)
        return replace(self, headers=headers, body=body.encode() if isinstance(body, str) else body)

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


def _plain_copy(value: Any) -> Any:
    """A signature's own ``deepcopy`` shares its members, which must stay as they are."""
    if isinstance(value, dict):
        return {key: _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item) for item in value]
    return value
