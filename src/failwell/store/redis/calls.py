"""How the journal talks to Redis: its scripts, and the commands that they are given."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple

from redis import ConnectionPool
from redis.exceptions import RedisError, ResponseError

from failwell.core.records import FORMAT
from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.store.redis.link import RedisConnections, Script

#: Between the parts of an index's member, and of a list in one value.
SEP = "\x1f"


class FromNow(NamedTuple):
    """As a command's argument: a time on the server's clock."""

    milliseconds: int


NOW = FromNow(0)

#: Its name, a key without the journal's prefix (or a whole key, as bytes), and arguments.
Command = tuple[str | bytes | int | FromNow, ...]


class Guarded(NamedTuple):
    #: Reads, each after the reply that it must give. No reply counts as empty.
    expected: Sequence[tuple[str, Command]]
    commands: "Sequence[Command | Guarded]"


_REFUSAL = re.compile("OOM|maxmemory|READONLY|MISCONF|NOREPLICAS|NOPERM|ACL|can't (run|access)")
#: A Redis that is full lets a script go on writing once it has begun to, and lets it delete.
_BEGIN: Command = ("HDEL", "usage", "")


def _script(*parts: str) -> Script:
    folder = files("failwell.store.redis") / "lua"
    return Script(
        "\n".join((folder / f"{part}.lua").read_text("utf-8") for part in ("base", *parts))
    )


# Read together, so that upgrading the package under a running worker cannot mix two versions.
SCRIPTS = {
    "batch": _script("request", "batch"),
    "commit": _script("request", "run", "commit"),
    "search": _script("search"),
    "swap": _script("run", "swap"),
}


def number(value: str | bytes | int | None) -> int:
    try:
        return int(value or 0)
    except ValueError:
        return 0


def exact(text: str) -> bytes:
    """The bytes behind a text from ``Calls.query``."""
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


class Arguments:
    """One script's KEYS and binary ARGV. A request can name a key only by its place here."""

    def __init__(self, prefix: str, *keys: str) -> None:
        self._prefix = prefix
        self.keys = {prefix + name: place for place, name in enumerate(("format", *keys), 1)}
        self.values: list[bytes] = []

    def key(self, name: str) -> int:
        return self.keys.setdefault(self._prefix + name, len(self.keys) + 1)

    def foreign_key(self, key: bytes) -> int:
        """One that is not the journal's."""
        return self.keys.setdefault(key.decode(errors="surrogateescape"), len(self.keys) + 1)

    def value(self, value: bytes) -> int:
        self.values.append(value)
        return len(self.values) + 1

    def command(self, command: Command | Guarded) -> object:
        """As ``lua/request.lua`` takes it."""
        if isinstance(command, Guarded):
            expected = [(reply, self.command(read)) for reply, read in command.expected]
            return {"expected": expected, "commands": self.commands(command.commands)}
        key = command[1]
        place = self.foreign_key(key) if isinstance(key, bytes) else self.key(str(key))
        return command[0], place, *command[2:]

    def dump(self, request: object) -> bytes:
        """Not as ASCII, so that damaged bytes go back as they came."""
        encoder = json.JSONEncoder(
            separators=(",", ":"),
            ensure_ascii=False,
            check_circular=False,
            default=lambda value: {"at": self.value(value)},
        )
        return exact(encoder.encode(request))

    def commands(self, commands: Iterable[Command | Guarded]) -> list[object]:
        return [*map(self.command, commands)]


class Calls:
    """Replies are as redis-py gives them, untyped."""

    #: Its keys have a hash tag of their own, so no script may name them beside any other.
    own_slot = False

    def __init__(self, pool: ConnectionPool, prefix: str) -> None:
        self.link, self.prefix = RedisConnections(pool), prefix

    def script(self, name: str, arguments: Arguments, request: object) -> Any:
        texts = [text.encode("utf-8", "surrogateescape") for text in arguments.keys]
        parts = (*texts, arguments.dump(request), *arguments.values)
        return self.run(name, parts, len(texts))

    def run(self, name: str, parts: Sequence[bytes], keys: int) -> Any:
        try:
            return self.link.run(SCRIPTS[name], *parts, keys=keys)
        except (RedisError, OSError) as error:
            raise _translated(error) from error

    def _batch(self, commands: Iterable[Command | Guarded], as_json: bool) -> Any:
        arguments = Arguments(self.prefix)
        request = {"commands": arguments.commands(commands), "as_json": as_json}
        return self.script("batch", arguments, request)

    def do(self, *commands: Command | Guarded) -> list[Any]:
        """Atomically. Returns their replies."""
        return list(self._batch(commands, as_json=False)) if commands else []

    def timed_query(self, *commands: Command) -> tuple[list[Any], int]:
        """The replies as text (see ``exact``), and the server's time."""
        replies, now = json.loads(self._batch(commands, True).decode(errors="surrogateescape"))
        return list(replies), int(now)

    def query(self, *commands: Command) -> list[Any]:
        return self.timed_query(*commands)[0] if commands else []

    def commit(self, writes: Sequence[Command | Guarded]) -> list[bool]:
        """Says which were made. It works on a full Redis too, since it is how room is made."""
        return [reply is not None for reply in self.do(_BEGIN, *writes)[1:]] if writes else []

    def force(self, *commands: Command) -> None:
        self.commit(commands)

    def scan(self, pattern: bytes) -> Iterator[bytes]:
        """Gives nothing where the server does not allow it."""
        for link in self.link.everywhere():
            cursor = None
            with suppress(RedisError, OSError):
                while cursor != b"0":
                    options = (b"MATCH", pattern, b"COUNT", b"5000")
                    cursor, keys = link.call(b"SCAN", cursor or b"0", *options)
                    yield from keys
            link.disconnect()

    def memory_settings(self) -> dict[str, str]:
        info = json.loads(self.script("batch", Arguments(self.prefix), {"info": "memory"}))
        return dict(re.findall(r"^(maxmemory(?:_policy)?):(\S+)", str(info), re.MULTILINE))
