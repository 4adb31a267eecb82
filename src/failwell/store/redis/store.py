"""The journal on Redis. ``lua/prelude.lua`` lists the keys."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from failwell.core.records import Head, Record
from failwell.store.interface import (
    DISMISSED,
    SAVED,
    CauseEntry,
    Change,
    Claim,
    Close,
    Losses,
    Orphan,
    Tombstone,
    TombstonesOf,
    Updated,
    Usage,
    Verdict,
    Write,
)
from failwell.store.redis import packing, quick
from failwell.store.redis import tombstones as redis_tombstones
from failwell.store.redis.calls import Calls, number
from failwell.store.redis.quick import SEP
from failwell.store.redis.runs import STEP, StoredRun, head_of, pairs

#: Entries of the index of ids that are read at once.
PAGE = 500
#: In seconds: for how long the blobs that came with a packed run are as good as a new read.
FRESH = 0.5
_GRANTED = Verdict(True)


def _verdict(reply: Any) -> Verdict:
    flags, deaths = (reply, b"") if isinstance(reply, int) else reply
    return Verdict(flags & 1 == 1, flags & 2 == 2, deaths.decode(errors="replace"), flags & 4 == 4)


class RedisStore:
    def __init__(self, pool: Any, prefix: str) -> None:
        self._calls = calls = Calls(pool, prefix)
        self._call, self._query = calls.script, calls.query
        #: The packed run that was loaded last, and when. A resume reads it, then changes it.
        self._loaded: tuple[StoredRun, float] | None = None

    def _run(self, name: str, request: dict[str, Any], *more: bytes) -> Any:
        """Edits a run, which must be unpacked for that."""
        stored = self._recent(request["run"])
        self._loaded = None
        while True:
            if stored:
                packing.unpack(self._calls, stored)
            if (reply := self._calls.request(name, request, *more)) != b"packed":
                return reply
            [stored] = self._read([request["run"]])

    def _recent(self, run: str) -> StoredRun | None:
        stored, when = self._loaded or (None, 0.0)
        return stored if stored and stored.id == run and time.monotonic() - when < FRESH else None

    def _read(self, runs: Sequence[str]) -> Iterator[StoredRun]:
        for page in self._pages(runs):
            yield from page

    def _pages(self, runs: Sequence[str]) -> Iterator[list[StoredRun]]:
        while runs:
            found, now = self._calls.exact_query("load", runs=runs)
            yield [StoredRun(id, pairs(flat), set(blobs), int(now)) for id, flat, blobs in found]
            runs = runs[len(found) :]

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
        if (short := quick.for_claim(claim)) and self._call(short[0], *short[1]):
            return _GRANTED
        return _verdict(self._write("claim", claim))

    def begin_ending(
        self,
        run: str,
        step_key: str,
        attempt_number: int,
        owner: str,
        lease: int,
        take_from: str | None = None,
        fence: bool = True,
    ) -> Verdict:
        request = {
            "run": run,
            "step_key": step_key,
            "attempt_number": attempt_number,
            "owner": owner,
            "lease": lease,
        }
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
        args = quick.for_close(close)
        reply = self._call("quick_close", *args, *result) if args else None
        return int(self._write("close", close, *result) if reply is None else reply)

    def load(self, run: str) -> Record | None:
        [stored] = self._read([run])
        if stored.packed:
            packing.fetch_frames(self._calls, stored)
        self._loaded = (stored, time.monotonic()) if stored.packed else None
        return stored.record()

    def blobs(self, run: str, names: Sequence[str]) -> dict[str, bytes]:
        if not names:
            return {}
        stored = self._recent(run)
        if stored is None or stored.blob_names:
            starts = range(0, len(names), PAGE)
            reads = [("HMGET", f"saved:{run}", *names[at : at + PAGE]) for at in starts]
            *pages, packed = self._calls.do(*reads, ("HEXISTS", f"run:{run}", "z:0"))
            values = [value for page in pages for value in page]
            found = {name: value for name, value in zip(names, values, strict=True) if value}
            if not packed:
                return found
            [stored] = self._read([run])
            if not stored.packed:
                return self.blobs(run, names)
        else:
            found = {}
        inside = stored.pack.blobs
        return {name: inside[name] for name in names if name in inside} | found

    def update(self, run: str, change: Change, version: int | None = None) -> Updated | None:
        given = vars(change) | {"run": run, "version": version, "blobs": None}
        request: dict[str, Any] = {name: one for name, one in given.items() if one is not None}
        request["step_states"] = {
            name: step_state.pack() for name, step_state in change.step_states.items()
        }
        request["dismissed"] = bool(change.fields.get(DISMISSED))
        request["fields"] = change.fields | {STEP + name: None for name in change.forget_steps}
        if change.forget_ids:
            [stored] = self._read([run])
            request["fields"] |= stored.without_ids(change.forget_ids)
        blobs = change.blobs.items()
        request["forget"] = [name for name, value in blobs if not value]
        more = [part for name, value in blobs if value for part in (name.encode(), value)]
        if not (reply := self._run("update", request, b"", *more)):
            return None
        new_version, full, *opened = reply.decode().split(SEP)
        return Updated(int(new_version), sorted(filter(None, opened)), full == "1")

    def find(self, id: str, prefix: bool = False, limit: int = 10) -> list[str]:
        created: dict[str, int] = {}
        request: dict[str, Any] = {"id": id, "prefix": prefix, "limit": PAGE}
        while True:
            page = self._query("find", **request)
            for entry, when in page:
                if when is not False:
                    created[entry.rpartition(SEP)[2]] = number(when)
            if len(page) < PAGE or (prefix and len(created) >= limit):
                return sorted(created, key=lambda run: (created[run], run), reverse=True)[:limit]
            request["after"] = page[-1][0]

    def forbid(self, ids: Sequence[str], forbidden: bool = True) -> None:
        self._query("forbid", ids=ids, forbidden=forbidden)

    def beat(self, worker_id: str, info: str, lease: int) -> None:
        self._query("beat", worker_id=worker_id, info=info, lease=lease)

    def workers(self) -> dict[str, str]:
        return dict(self._query("workers"))

    def orphaned(self, limit: int) -> list[Orphan]:
        return [Orphan(*entry) for entry in self._query("stranded", limit=limit)]

    def held(self, worker_id: str) -> list[Orphan]:
        return [Orphan(*entry) for entry in self._query("held", worker_id=worker_id)]

    def due(self, limit: int, hold: int) -> list[Head]:
        return [head_of(*one) for one in self._calls.exact_query("due", limit=limit, hold=hold)]

    def tagged(
        self, tags: Sequence[str], since: int = 0, limit: int = 50, offset: int = 0
    ) -> list[Head]:
        request = {"tags": tags, "since": since, "limit": limit, "offset": offset}
        found = self._calls.exact_query("tagged", **request)
        return [head_of(*entry) for entry in found if entry[1]]

    def count(self, tags: Sequence[str], edges: Sequence[int] = (0,)) -> list[list[int]]:
        return list(self._query("count", tags=tags, edges=edges))

    def causes(self) -> list[CauseEntry]:
        return [
            CauseEntry(id, info, runs, number(first), number(last))
            for id, info, runs, first, last in self._query("causes")
        ]

    def counters(self) -> dict[str, int]:
        return {name: number(value) for name, value in pairs(self._query("counters")).items()}

    def trim(
        self,
        tag: str,
        keep: int | None,
        age: int | None,
        limit: int,
        tombstones_of: TombstonesOf | None = None,
    ) -> int:
        dropped, self._loaded = 0, None
        for page in self._pages(self._query("oldest", tag=tag, keep=keep, age=age, limit=limit)):
            doomed, tombstones = [], list[Tombstone]()
            for stored in page:
                record = stored.record()
                if record and not record.may_go_as(tag):
                    if tag == DISMISSED:
                        self._calls.do(("ZREM", f"tag:{tag}", stored.id))
                    continue
                doomed.append(stored.guard)
                tombstones += tombstones_of(record) if tombstones_of and record else ()
            self.add_tombstones(tombstones)
            dropped += self._calls.request("trim", {"runs": doomed, "tag": tag}) if doomed else 0
        return dropped

    def drop(self, run: str, seen: Record | None = None) -> bool:
        doomed, self._loaded = [run], None
        if seen:
            [stored] = self._read([run])
            now = stored.record()
            if now is None or (now.version, now.cancelled) != (seen.version, seen.cancelled):
                return False
            doomed = stored.guard
        return bool(self._calls.request("trim", {"runs": [doomed]}))

    def add_tombstones(self, tombstones: Sequence[Tombstone]) -> None:
        redis_tombstones.add_tombstones(self._calls, tombstones)

    def tombstoned(self, run: str, names: Sequence[str]) -> set[str]:
        return redis_tombstones.tombstoned(self._calls, run, names)

    def expire_tombstones(self, before: int, room: int) -> int:
        return redis_tombstones.expire(self._calls, before, room)

    def pack(self, age: int, limit: int) -> int:
        runs = self._query("oldest", tag=SAVED, keep=None, age=age, limit=limit)
        for page in self._pages(runs):
            packing.pack(self._calls, page)
        return len(runs)

    def tidy(self, age: int) -> None:
        self._query("tidy", age=age)
        packing.forget_unused_frames(self._calls)

    def set_budget(self, room: int, limit: int) -> None:
        # The scripts compare these with the runs' bytes alone.
        [(frames, tombstones)] = self._calls.do(("HMGET", "usage", "frames", "tombstones"))
        rest = number(frames) + redis_tombstones.size(number(tombstones))
        self._calls.force(("HSET", "usage", "room", room - rest, "limit", limit - rest))

    def add_losses(self, runs: int) -> None:
        when = self.now()
        self._calls.force(("HINCRBY", "usage", "lost", runs), ("HSET", "usage", "lost_at", when))

    def losses(self) -> Losses:
        [found] = self._calls.do(("HMGET", "usage", "lost", "lost_at"))
        return Losses(*map(number, found))

    def namespaces(self) -> list[str]:
        start = self._calls.prefix.removesuffix(b":").rpartition(b":")[0] + b":"
        end = b":tag:state:running"
        keys = self._calls.scan(re.sub(rb"([][*?\\])", rb"\\\1", start) + b"*" + end)
        names = {key[len(start) : -len(end)].decode(errors="replace") for key in keys}
        return sorted(unquote(name) for name in names if ":" not in name)

    def usage(self) -> Usage:
        sizes, info = self._query("usage")
        rows, saved, frames, tombstones, running = map(number, sizes)
        tombstones = redis_tombstones.size(tombstones)
        memory = dict(re.findall(r"^(maxmemory(?:_policy)?):(\S+)", info, re.MULTILINE))
        return Usage(
            rows + saved + frames + tombstones,
            saved,
            number(memory.get("maxmemory")),
            memory.get("maxmemory_policy", ""),
            running,
            tombstones,
        )

    def now(self) -> int:
        return int(self._query("now"))

    def disconnect(self) -> None:
        self._calls.link.disconnect()
