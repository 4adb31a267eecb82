"""The journal on Redis. ``lua/prelude.lua`` lists the keys."""

import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from redis.exceptions import RedisError, ResponseError

from failwell.errors import JournalTooNew, JournalUnavailable
from failwell.journal import redis_quick
from failwell.journal.redis_link import Link, Script
from failwell.journal.redis_quick import SEP
from failwell.journal.store import (
    CauseEntry,
    Change,
    Claim,
    Close,
    Stranded,
    Updated,
    Usage,
    Verdict,
    Write,
)
from failwell.model.records import FORMAT, Head, Record, Token, dump

_HEAD = ("state", "created", "updated", "task", "summary")
_BOOKKEEPING = ("book", "tags", "size", "blob_size")
_BOOK = re.compile(r"-?\d+ (\d+) (\d+) (\d) -?\d+ -?\d+")
_REFUSAL = re.compile("OOM|maxmemory|READONLY|MISCONF|NOREPLICAS|NOPERM|ACL|can't (run|access)")
_GRANTED = Verdict(True)


def _script(*parts: str) -> Script:
    folder = files("failwell.journal") / "lua"
    sources = [(folder / f"{part}.lua").read_text("utf-8") for part in ("base", *parts)]
    return Script("\n".join(sources))


# Read together, so that upgrading the package under a running worker cannot mix two versions.
_SCRIPTS = {
    **{name: _script("prelude", "run", name) for name in ("claim", "seize", "close")},
    **{name: _script("quick", "quick_read", name) for name in ("quick_claim", "quick_close")},
    "quick_start": _script("quick", "quick_start"),
    "update": _script("prelude", "run", "shed", "update"),
    "trim": _script("prelude", "shed", "trim"),
    "query": _script("prelude", "query"),
}


def _number(text: object) -> int:
    try:
        return int(str(text))
    except ValueError:
        return 0


def _head(id: str, state: str, created: str, updated: str, task: str, summary: str) -> Head:
    return Head(id, state, _number(created), _number(updated), task, summary)


def _pairs(flat: list[str]) -> dict[str, str]:
    items = iter(flat)
    return dict(zip(items, items, strict=True))


def _verdict(reply: Any) -> Verdict:
    flags, deaths = (reply, b"") if isinstance(reply, int) else reply
    return Verdict(flags & 1 == 1, flags & 2 == 2, deaths.decode(errors="replace"))


class RedisStore:
    def __init__(self, pool: Any, prefix: str) -> None:
        self._link = Link(pool)
        self._prefix = prefix.encode()

    def _run(self, name: str, request: dict[str, Any], *more: bytes) -> Any:
        return self._call(name, dump(request).encode(), *more)

    def _call(self, name: str, *args: bytes) -> Any:
        try:
            return self._link.run(_SCRIPTS[name], self._prefix, *args)
        except (RedisError, OSError) as error:
            if newer := re.search(r"FAILWELL_FORMAT (\S+)", str(error)):
                raise JournalTooNew.of(newer[1], FORMAT) from None
            # A script's own error: trying again would not help. Redis 6 words its refusals alike.
            text = str(error)
            if type(error) is ResponseError and "user_script" in text and not _REFUSAL.search(text):
                raise ValueError(f"The journal refused a record: {error}") from error
            raise JournalUnavailable(f"{type(error).__name__}: {error}") from error

    def _query(self, op: str, **request: Any) -> Any:
        return json.loads(self._run("query", request | {"op": op}).decode(errors="replace"))

    def _write(self, name: str, write: Write, *result: bytes) -> Any:
        request = {field: value for field, value in vars(write).items() if value}
        if result:
            request["result"] = True
        more = [request.pop("row", "").encode(), *result]
        for blob, value in request.pop("blobs", {}).items():
            if value:
                more += (blob.encode(), value)
        return self._run(name, request, *more)

    def claim(self, claim: Claim) -> Verdict:
        if (quick := redis_quick.for_claim(claim)) and self._call(quick[0], *quick[1]):
            return _GRANTED
        return _verdict(self._write("claim", claim))

    def seize(
        self,
        run: str,
        token: str,
        turn: int,
        holder: str,
        lease: int,
        take_from: str | None = None,
        fence: bool = True,
    ) -> Verdict:
        request = {"run": run, "token": token, "turn": turn, "holder": holder, "lease": lease}
        return _verdict(self._run("seize", request | {"take_from": take_from, "fence": fence}))

    def close(self, close: Close) -> bool:
        return bool(self._close(close))

    def close_with_result(self, close: Close, result: tuple[bytes, bytes, int]) -> bool | None:
        """Also stores Celery's result, given as its key, value and lifetime in seconds.

        ``None``, and does neither, if there is a result already.
        """
        key, value, expires = result
        reply = self._close(close, key, value, b"%d" % expires)
        return None if reply < 0 else bool(reply)

    def _close(self, close: Close, *result: bytes) -> int:
        args = redis_quick.for_close(close)
        reply = self._call("quick_close", *args, *result) if args else None
        return int(self._write("close", close, *result) if reply is None else reply)

    def load(self, run: str) -> Record | None:
        flat, blobs, now = self._query("load", run=run)
        fields = _pairs(flat)
        if "state" not in fields:
            return None
        head = _head(run, *(fields.pop(name, "") for name in _HEAD))
        book, tags, *_ = [fields.pop(name, "") for name in _BOOKKEEPING]
        numbers = _BOOK.fullmatch(book)
        version, care, cancelled = map(int, numbers.groups()) if numbers else (0, 0, 0)
        record = Record(
            head,
            version,
            care,
            cancelled == 1,
            tokens={},
            fields={},
            tags=[tag for tag in tags.split(SEP) if tag],
            blobs=set(blobs),
            now=int(now),
            damaged=not numbers,
        )
        for name, value in fields.items():
            if name.startswith("t:"):
                try:
                    record.tokens[name[2:]] = Token.unpack(value)
                except ValueError:
                    record.damaged = True
            elif not name.startswith("i:"):
                record.fields[name] = value
        return record

    def blobs(self, run: str, names: Sequence[str]) -> dict[str, bytes]:
        if not names:
            return {}
        saved = self._prefix + b"saved:" + run.encode()
        try:
            values = self._link.call(b"HMGET", saved, *(name.encode() for name in names))
        except (RedisError, OSError) as error:
            if "WRONGTYPE" in str(error):
                return {}
            raise JournalUnavailable(f"{type(error).__name__}: {error}") from error
        return {name: value for name, value in zip(names, values, strict=True) if value}

    def update(self, run: str, change: Change, version: int | None = None) -> Updated | None:
        given = vars(change) | {"run": run, "version": version, "blobs": None}
        request: dict[str, Any] = {name: one for name, one in given.items() if one is not None}
        request["tokens"] = {name: token.pack() for name, token in change.tokens.items()}
        blobs = change.blobs.items()
        request["forget"] = [name for name, value in blobs if not value]
        more = [part for name, value in blobs if value for part in (name.encode(), value)]
        if not (reply := self._run("update", request, b"", *more)):
            return None
        new_version, *opened = reply.decode().split(SEP)
        return Updated(int(new_version), sorted(filter(None, opened)))

    def find(self, id: str, prefix: bool = False, limit: int = 10) -> list[str]:
        return list(self._query("find", id=id, prefix=prefix, limit=limit))

    def forbid(self, ids: Sequence[str], forbidden: bool = True) -> None:
        self._query("forbid", ids=ids, forbidden=forbidden)

    def beat(self, boot: str, info: str, lease: int) -> None:
        self._query("beat", boot=boot, info=info, lease=lease)

    def workers(self) -> dict[str, str]:
        return dict(self._query("workers"))

    def stranded(self, limit: int) -> list[Stranded]:
        return [Stranded(*entry) for entry in self._query("stranded", limit=limit)]

    def held(self, boot: str) -> list[Stranded]:
        return [Stranded(*entry) for entry in self._query("held", boot=boot)]

    def due(self, limit: int, hold: int) -> list[Head]:
        return [_head(*entry) for entry in self._query("due", limit=limit, hold=hold)]

    def tagged(
        self, tags: Sequence[str], since: int = 0, limit: int = 50, offset: int = 0
    ) -> list[Head]:
        found = self._query("tagged", tags=tags, since=since, limit=limit, offset=offset)
        return [_head(*entry) for entry in found if entry[1]]

    def count(self, tags: Sequence[str], edges: Sequence[int] = (0,)) -> list[list[int]]:
        return list(self._query("count", tags=tags, edges=edges))

    def causes(self) -> list[CauseEntry]:
        return [
            CauseEntry(id, info, runs, _number(first), _number(last))
            for id, info, runs, first, last in self._query("causes")
        ]

    def counters(self) -> dict[str, int]:
        return {name: _number(value) for name, value in _pairs(self._query("counters")).items()}

    def trim(
        self, tag: str, keep: int | None, age: int | None, limit: int, blobs_only: bool = False
    ) -> int:
        request = {"tag": tag, "keep": keep, "age": age, "limit": limit, "blobs_only": blobs_only}
        return int(self._run("trim", request))

    def drop(self, run: str) -> None:
        self._run("trim", {"run": run})

    def tidy(self, age: int) -> None:
        self._query("tidy", age=age)

    def ration(self, budget: int) -> int:
        return _number(self._query("ration", budget=budget))

    def usage(self) -> Usage:
        rows, saved, info = self._query("usage")
        memory = dict(re.findall(r"^(maxmemory(?:_policy)?):(\S+)", info, re.MULTILINE))
        return Usage(
            _number(rows) + _number(saved),
            _number(saved),
            _number(memory.get("maxmemory")),
            memory.get("maxmemory_policy", ""),
        )

    def now(self) -> int:
        return int(self._query("now"))

    def disconnect(self) -> None:
        self._link.disconnect()
