"""The one codec for users' data in the journal and the spool.

The stores and the spool take what it gives as opaque bytes, and nothing else looks inside them. So
a change to how that data is held, such as compression or encryption, is made here alone.
"""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypedDict

from amqp import serialization as amqp
from celery.backends.base import Backend
from kombu import serialization
from kombu.utils import json as kombu_json

from failwell.core import canvas
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import Sig
from failwell.core.message import Message
from failwell.core.records import dump
from failwell.core.ticket import HEADER, digest
from failwell.errors import FailwellError

_encode = kombu_json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# A saved message has no place for more, so what a first-format reader must not publish as it
# stands is set aside under the ticket's header, which that reader overwrites.
_ASIDE = {"headers": ("compression",), "properties": ("expiration", "user_id")}

# Encrypted data is a Fernet token, as the body of a message that has no id. An older worker can
# make no step of that, so it leaves a dead worker's step to one that can call its errbacks.
_SEALED = b'[{},{},"","","application/x-failwell-fernet","'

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


class MissingKey(FailwellError):
    """The data is whole, so it must be left for a process that has its key."""


class Payloads:
    """An app's is ``AppContext.payloads``.

    Encoding raises kombu's ``EncodeError`` for what the serializer cannot hold. Decoding raises its
    ``ContentDisallowed`` for a format that the app does not accept, ``MissingKey``, and anything
    for damaged data.
    """

    def __init__(self, accept: set[str], keys: Sequence[str] = ()) -> None:
        """``accept`` has the content types that the app accepts. The first key encrypts."""
        self._accept = accept
        #: They name the keys, and give nothing of them away.
        self.fingerprints = [digest("failwell key", key, size=4) for key in keys]
        if keys:
            from cryptography.fernet import Fernet, MultiFernet

            self._fernet = MultiFernet(map(Fernet, keys))

    def _seal(self, data: bytes) -> bytes:
        if not self.fingerprints:
            return data
        return b'%s%s"]\n%s' % (_SEALED, self.fingerprints[0].encode(), self._fernet.encrypt(data))

    def _open(self, data: bytes) -> bytes:
        if not data.startswith(_SEALED):
            return data
        self.require_keys([data])
        try:
            return self._fernet.decrypt(data.partition(b"\n")[2])
        except Exception as error:
            raise ValueError("The encrypted data is damaged.") from error

    def require_keys(self, blobs: Iterable[bytes]) -> None:
        """Raises ``MissingKey`` now, if decoding one of them would."""
        for blob in blobs:
            if blob.startswith(_SEALED):
                needed = blob[len(_SEALED) : len(_SEALED) + 8].decode("ascii", "replace")
                if needed not in self.fingerprints:
                    raise MissingKey(
                        "What the journal saved is encrypted with a key that this process lacks "
                        f"(fingerprint {needed!r}). Add that key to failwell_encryption_keys."
                    )

    def _encode(self, value: object, serializer: str) -> bytes:
        """As a message with no headers, so that it names its own format."""
        return self.encode_message(Message.of({}, {}, {}, serialization.dumps(value, serializer)))

    def _decode(self, data: bytes, *also_accept: str) -> Any:
        saved, accept = self.decode_message(data), self._accept.union(also_accept)
        return serialization.loads(
            saved.body, saved.content_type, saved.content_encoding, accept=accept
        )

    def encode_message(self, message: Message) -> bytes:
        return self._seal(_pack(message))

    def decode_message(self, data: bytes) -> Message:
        """Its body stays as it was sent."""
        return _unpack(self._open(data))

    def encode_value(self, value: object, serializer: str) -> bytes:
        """A step's result, in the format of the messages that would have carried it on."""
        return self._encode(value, serializer)

    def decode_value(self, data: bytes) -> object:
        return self._decode(data)

    def encode_retry(self, call: Sequence[object], serializer: str) -> bytes:
        """The args, kwargs and options of a retry that could not be sent."""
        return self._encode(call, serializer)

    def decode_retry(self, data: bytes) -> list[object]:
        return list(self._decode(data))

    def encode_call(self, signature: Sig, args: Sequence[object], serializer: str) -> bytes:
        """A signature that could not be sent, and what it was given."""
        return self._encode([canvas.plain_copy(signature), args], serializer)

    def decode_call(self, data: bytes) -> tuple[Sig, list[object]]:
        signature, args = self._decode(data)
        return signature, list(args)

    def encode_ending(self, ending: SavedEnding) -> bytes:
        return self._seal(dump(ending).encode())

    def decode_ending(self, data: bytes) -> SavedEnding:
        ending: SavedEnding = json.loads(self._open(data))
        return ending

    def encode_join(self, join: SavedJoin, backend: Backend) -> bytes:
        return self._encode(join, backend.serializer)

    def decode_join(self, data: bytes, backend: Backend) -> SavedJoin:
        join: SavedJoin = self._decode(data, backend.content_type)
        return join

    def encode_results(self, results: Mapping[str, object], backend: Backend) -> bytes:
        """A run's final results, by the ids of their steps."""
        return self._encode(results, backend.serializer)

    def decode_results(self, data: bytes, backend: Backend) -> dict[str, object]:
        return dict(self._decode(data, backend.content_type))

    def encode_handler(self, signature: Sig, serializer: str) -> str:
        """Text, since an ``on_end`` handler is kept in a field of its run."""
        return base64.b64encode(self._encode(signature, serializer)).decode()

    def decode_handler(self, text: str) -> Sig:
        signature: Sig = self._decode(base64.b64decode(text))
        return signature

    def encode_corrections(self, rows: Sequence[Sequence[object]]) -> str:
        """Text, since the arguments that a batch gives its runs are kept in a memo."""
        return base64.b64encode(self._seal(json.dumps(rows).encode())).decode()

    def decode_corrections(self, text: str) -> list[tuple[str | None, str, str | None, object]]:
        return list(json.loads(self._open(base64.b64decode(text))))

    def encode_checkpoints(self, done: Mapping[str, list[ItemKey]]) -> bytes:
        """The items that are done, by the names of their loops."""
        return self._seal(dump(done).encode())

    def decode_checkpoints(self, data: bytes) -> dict[str, list[ItemKey]]:
        done: dict[str, list[ItemKey]] = json.loads(self._open(data))
        return done


def encode_note(ended: AttemptRecord, checkpoints: Mapping[str, bytes]) -> str:
    """Text, for a message or a result. The record is redacted, and the checkpoints are sealed."""
    blobs = {name: base64.b64encode(blob).decode() for name, blob in checkpoints.items()}
    return f"[{ended.dump()},{dump(blobs)}]"


def decode_note(text: str) -> tuple[AttemptRecord, dict[str, bytes]]:
    ended, blobs = json.loads(text)
    return AttemptRecord.load(ended)[0], {name: base64.b64decode(blobs[name]) for name in blobs}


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
            amqp.loads("F", amqp.dumps("F", [entry]), 0)  # An old one writes more than it reads.
            odd[name] = value
        if read is None or name in odd:
            del table[name]
    return odd
