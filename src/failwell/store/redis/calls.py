"""How the journal talks to Redis: its scripts, and writes that are decided in Python."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple

from redis.exceptions import RedisError, ResponseError

from failwell.core.records import FORMAT, dump
from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.store.redis.link import Link, Script

#: Its name, a key without the journal's prefix, and arguments.
Command = tuple[str | bytes | int, ...]

_REFUSAL = re.compile("OOM|maxmemory|READONLY|MISCONF|NOREPLICAS|NOPERM|ACL|can't (run|access)")
#: A Redis that is full lets a script go on writing once it has begun to, and lets it delete.
_BEGIN: Command = ("HDEL", "usage", "")


def _script(*parts: str) -> Script:
    folder = files("failwell.store.redis") / "lua"
    sources = [(folder / f"{part}.lua").read_text("utf-8") for part in ("base", *parts)]
    return Script("\n".join(sources))


# Read together, so that upgrading the package under a running worker cannot mix two versions.
_SCRIPTS = {
    **{name: _script("prelude", "run", name) for name in ("claim", "seize", "close", "update")},
    **{name: _script("quick", "quick_read", name) for name in ("quick_claim", "quick_close")},
    "quick_start": _script("quick", "quick_start"),
    "trim": _script("prelude", "trim"),
    "query": _script("prelude", "query"),
    "batch": _script("batch"),
}


class Guarded(NamedTuple):
    #: Reads, each after the reply that it must give. No reply counts as empty.
    expected: Sequence[tuple[str, Command]]
    commands: Sequence[Command]


def number(value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        return 0


def exact(text: str) -> bytes:
    """The bytes behind a text from ``Calls.exact_query``."""
    return text.encode(errors="surrogateescape")


def readable(text: str) -> str:
    return text if text.isascii() else exact(text).decode(errors="replace")


def _translated(error: Exception) -> Exception:
    text = str(error)
    if newer := re.search(r"FAILWELL_FORMAT (\S+)", text):
        return JournalTooNew.of(newer[1], FORMAT)
    # A script's own error: trying again would not help. Redis 6 words its refusals alike.
    if type(error) is ResponseError and "user_script" in text and not _REFUSAL.search(text):
        return ValueError(f"The journal refused a record: {error}")
    return JournalUnavailable(f"{type(error).__name__}: {error}")


class Calls:
    def __init__(self, pool: Any, prefix: str) -> None:
        self.link = Link(pool)
        self.prefix = prefix.encode()

    def script(self, name: str, *args: bytes) -> Any:
        try:
            return self.link.run(_SCRIPTS[name], self.prefix, *args)
        except (RedisError, OSError) as error:
            raise _translated(error) from error

    def request(self, name: str, request: object, *more: bytes) -> Any:
        return self.script(name, dump(request).encode(), *more)

    def query(self, op: str, **request: Any) -> Any:
        return json.loads(self.request("query", request | {"op": op}).decode(errors="replace"))

    def exact_query(self, op: str, **request: Any) -> Any:
        """For a reply that may hold binary values."""
        reply = self.request("query", request | {"op": op})
        return json.loads(reply.decode(errors="surrogateescape"))

    def _batch(self, writes: Sequence[Guarded]) -> list[Any]:
        binary: list[bytes] = []

        def part(value: str | bytes | int) -> object:
            if not isinstance(value, bytes):
                return str(value)
            binary.append(value)
            return [len(binary) + 2]

        request = [
            (
                [(reply, [*map(part, read)]) for reply, read in expected],
                [[*map(part, command)] for command in commands],
            )
            for expected, commands in writes
        ]
        return list(self.request("batch", request, *binary))

    def do(self, *commands: Command) -> list[Any]:
        """Atomically. Returns their replies."""
        return list(self._batch([Guarded((), commands)])[0])

    def commit(self, writes: Sequence[Guarded]) -> list[bool]:
        """Says which were made. It works on a full Redis too, since it is how room is made."""
        replies = self._batch([Guarded((), [_BEGIN]), *writes])[1:] if writes else []
        return [reply is not None for reply in replies]

    def force(self, *commands: Command) -> None:
        self.commit([Guarded((), commands)])

    def scan(self, pattern: bytes) -> Iterator[bytes]:
        """Gives nothing where the server does not allow it."""
        cursor = None
        with suppress(RedisError, OSError):
            while cursor != b"0":
                options = (b"MATCH", pattern, b"COUNT", b"5000")
                cursor, keys = self.link.call(b"SCAN", cursor or b"0", *options)
                yield from keys
