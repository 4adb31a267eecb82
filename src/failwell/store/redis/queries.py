"""The journal on Redis: the operations that span runs."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from urllib.parse import unquote

from failwell.core.records import FORMAT, KEY, STEP, Head, worker_of
from failwell.core.search import texts
from failwell.core.step import View
from failwell.store.interface import CAUSE, FIRST, STATE, CauseEntry, Losses, Orphan, Place, Usage
from failwell.store.presence import SILENCE
from failwell.store.redis import packing, tombstones
from failwell.store.redis.calls import (
    NOW,
    SEP,
    Calls,
    Command,
    FromNow,
    Guarded,
    exact,
    number,
    readable,
)
from failwell.store.redis.runs import (
    CHUNK,
    CUTTINGS,
    HEAD,
    HEAD_CHUNKS,
    head_of,
    pairs,
)

#: Entries of an index that are read at once.
PAGE, _WALK = 500, 2000
#: As many as a worker remembers by default.
_MOST_REVOKES = 50_000
_RUNNING = f"tag:{STATE}running"
_PARTS = ("rows", "saved", "frames", "tombstones")
_DEAD: Command = ("ZRANGEBYSCORE", "leases", "-inf", NOW)
#: The entries that a search reads, and about how many of a run's it looks through at once.
_SEARCHED, _SCAN = f"[{''.join(name[0] for name in (*texts.FIELDS, KEY))}]*", 300
#: Two marks, which end the names in ``texts.KINDS``. Few words have a g, so Lua finds them quickly.
_CUT_BY = [*map(exact, (_SEARCHED, str(_SCAN), 'gs":"', 'ge":"'))]
#: Runs whose entries are given whole in one reply.
_FEW = 10


def _scan(run: str, cursor: str) -> Command:
    return "HSCAN", f"run:{run}", cursor, "MATCH", _SEARCHED, "COUNT", _SCAN


def _pages(key: str, size: int) -> list[Command]:
    """The last first, so that an entry which goes meanwhile moves no other out of sight."""
    return [("ZRANGE", key, at, at + _WALK - 1) for at in reversed(range(0, size, _WALK))]


class RedisQueries:
    _calls: Calls

    def find(self, id: str, prefix: bool = False, limit: int = 10) -> list[str]:
        created: dict[str, int] = {}
        first = (id if prefix else id + SEP).encode(errors="replace")
        start, stop = b"[" + first, b"(" + first + b"\xff"
        while True:
            [page] = self._calls.do(("ZRANGEBYLEX", "ids", start, stop, "LIMIT", 0, PAGE))
            runs = list({entry.decode(errors="replace").rpartition(SEP)[2] for entry in page})
            found = self._calls.query(*(("HMGET", f"run:{run}", *HEAD[:2]) for run in runs))
            created |= {run: number(v[1]) for run, v in zip(runs, found, strict=True) if v[0]}
            if len(page) < PAGE or (prefix and len(created) >= limit):
                return sorted(created, key=lambda run: (created[run], run), reverse=True)[:limit]
            start = b"(" + page[-1]

    def forbid(self, ids: Sequence[str], forbidden: bool = True) -> None:
        if forbidden:
            self._calls.do(*(("ZADD", "forbidden", NOW, id) for id in ids))
        else:
            self._calls.do(*(("ZREM", "forbidden", id) for id in ids))

    def add_revokes(self, ids: Sequence[str], keep: int) -> None:
        self._calls.do(
            *(("ZADD", "revoked", FromNow(keep), id) for id in ids),
            ("ZREMRANGEBYSCORE", "revoked", "-inf", NOW),
            ("ZREMRANGEBYRANK", "revoked", 0, -_MOST_REVOKES - 1),
            ("PEXPIRE", "revoked", keep),
        )

    def revokes(self) -> dict[str, int]:
        read: Command = ("ZRANGEBYSCORE", "revoked", FromNow(1), "+inf", "WITHSCORES")
        [found], now = self._calls.timed_query(read)
        return {readable(id): number(until) - now for id, until in pairs(found).items()}

    def beat(self, worker_id: str, info: str, lease: int) -> None:
        self._calls.do(
            ("ZADD", "leases", FromNow(lease), worker_id),
            ("HSET", "workers", worker_id, info),
            ("HDEL", f"memos:{SILENCE}", worker_id),
            ("ZREM", f"memos:{SILENCE}:due", worker_id),
            ("SETNX", "format", FORMAT),
        )

    def workers(self) -> dict[str, str]:
        live, infos = self._calls.query(
            ("ZRANGEBYSCORE", "leases", FromNow(1), "+inf"), ("HGETALL", "workers")
        )
        known = pairs(infos)
        return {readable(one): readable(known[one]) for one in live if one in known}

    def lease_end(self, worker_id: str) -> int:
        return number(self._calls.query(("ZSCORE", "leases", worker_id))[0])

    def orphaned(self, limit: int) -> list[Orphan]:
        [dead] = self._calls.query(_DEAD)
        if not dead:
            return []
        # The leases are read again with the sets, since a worker may have come back.
        sets: list[Command] = [("SRANDMEMBER", f"held:{one}", limit) for one in dead]
        still_dead, *found = self._calls.query(_DEAD, *sets)
        orphans: list[Orphan] = []
        for worker_id, members in zip(dead, found, strict=True):
            if worker_id in still_dead and len(orphans) < limit:
                orphans += self._really_held(worker_id, members)
        return orphans[:limit]

    def held(self, worker_id: str) -> list[Orphan]:
        return self._really_held(worker_id, *self._calls.query(("SMEMBERS", f"held:{worker_id}")))

    def _really_held(self, worker_id: str, members: Sequence[str]) -> list[Orphan]:
        """Takes those out of the index that their run does not bear out."""
        steps = [member.partition(SEP)[::2] for member in members]
        reads: list[Command] = [("HGET", f"run:{run}", STEP + key) for run, key in steps]
        held, stale = [], []
        for member, (run, key), read, packed in zip(
            members, steps, reads, self._calls.query(*reads), strict=True
        ):
            step = View(entries={STEP + key: packed}).step(key)
            if step and step.busy and worker_of(step.owner) == worker_id:
                held.append(Orphan(readable(run), readable(key), readable(step.owner)))
            else:
                stale.append(
                    Guarded([(packed or "", read)], [("SREM", f"held:{worker_id}", member)])
                )
        self._calls.commit(stale)
        return held

    def _heads(self, runs: Sequence[str]) -> list[Head]:
        # A packed run's summary is in the first chunks of its pack.
        names = (*HEAD, *(f"{CHUNK}{n}" for n in range(HEAD_CHUNKS)))
        found = self._calls.query(*(("HMGET", f"run:{run}", *names) for run in runs))
        texts = ([value or "" for value in values] for values in found)
        return [head_of(run, *v[:5], "".join(v[5:])) for run, v in zip(runs, texts, strict=True)]

    def due(self, limit: int, hold: int) -> list[Head]:
        page: Command = ("ZRANGEBYSCORE", "due", "-inf", NOW, "WITHSCORES", "LIMIT", 0, limit)
        due = pairs(*self._calls.query(page))
        holds = [
            Guarded([(when, ("ZSCORE", "due", run))], [("ZADD", "due", FromNow(hold), run)])
            for run, when in due.items()
        ]
        return self._heads(
            [run for run, won in zip(due, self._calls.do(*holds), strict=True) if won]
        )

    def tagged(
        self, tags: Sequence[str], since: int = 0, limit: int = 50, offset: int = 0
    ) -> list[Head]:
        keys = [f"tag:{tag}" for tag in tags]
        if len(keys) == 1:
            page = ("LIMIT", offset, limit)
            [runs] = self._calls.query(("ZREVRANGEBYSCORE", keys[0], "+inf", since, *page))
        else:
            runs = [*islice(self._shared_by(keys, since), offset, offset + limit)]
        return self.heads([*runs])

    def heads(self, runs: Sequence[str]) -> list[Head]:
        pages = (self._heads(runs[at : at + PAGE]) for at in range(0, len(runs), PAGE))
        return [head for page in pages for head in page if head.state]

    def walk(self, tags: Sequence[str], since: int, after: Place | None, limit: int) -> list[Place]:
        passed, size = 0, limit
        while True:
            span = (after.at if after else "+inf", since, "WITHSCORES", "LIMIT", passed, size)
            [flat] = self._calls.query(("ZREVRANGEBYSCORE", f"tag:{tags[0]}", *span))
            if not flat:
                return []
            found = [*map(Place._make, zip(map(number, flat[1::2]), flat[::2], strict=True))]
            # The page starts with the runs of the last one's millisecond, and may have no others.
            while found and after and found[0] >= after:
                del found[0]
            after, passed = (found[-1], 0) if found else (after, passed + size)
            for tag in tags[1:]:
                if runs := [place.run for place in found]:
                    [scores] = self._calls.query(("ZMSCORE", f"tag:{tag}", *runs))
                    found = [place for place, score in zip(found, scores, strict=True) if score]
            if found:
                return found[:limit]
            size = max(size, min(2 * size, _WALK))

    def cuttings(self, runs: Sequence[str]) -> list[str]:
        """``lua/search.lua`` cuts around each mark. It gives false for a run too large to read."""
        start, found = exact(self._calls.prefix), list[str]()
        while some := runs[len(found) : len(found) + PAGE]:
            keys = [b"%brun:%b" % (start, run.encode(errors="surrogateescape")) for run in some]
            reply = self._calls.run("search", [start + b"format", *keys, *_CUT_BY], len(keys) + 1)
            cut = json.loads(reply.decode(errors="replace"))
            found += [one or self._cut_large(run) for run, one in zip(some, cut, strict=False)]
        return found

    def _cut_large(self, run: str) -> str:
        entries, cursor = dict[str, str](), ""
        while cursor != "0":
            [(cursor, flat)] = self._calls.query(_scan(run, cursor or "0"))
            entries |= pairs(flat)
        return readable(texts.cut(entries))

    def first_cuttings(self, runs: Sequence[str]) -> list[str]:
        found = []
        for some in (runs[at : at + _FEW] for at in range(0, len(runs), _FEW)):
            named: list[Command] = [("HMGET", f"run:{run}", KEY, CUTTINGS + "0") for run in some]
            replies = self._calls.query(*named, *(_scan(run, "0") for run in some))
            packed = iter(
                self.cuttings([run for run, one in zip(some, replies, strict=False) if one[1]])
            )
            for (key, is_packed), (_, flat) in zip(replies, replies[len(some) :], strict=False):
                own = pairs(flat) | {KEY: key or ""}
                found.append(next(packed) if is_packed else readable(texts.cut(own)))
        return found

    def _shared_by(self, keys: list[str], since: int) -> Iterator[str]:
        """Walks the smallest index, newest first."""
        sizes = self._calls.query(*(("ZCOUNT", key, since, "+inf") for key in keys))
        (size, smallest), *others = sorted(zip(sizes, keys, strict=True))
        seen = set[str]()  # A run that is added meanwhile pushes another onto the next page.
        for start in range(0, size, _WALK):
            [runs] = self._calls.query(("ZREVRANGE", smallest, start, min(start + _WALK, size) - 1))
            scores = self._calls.query(*(("ZMSCORE", key, *runs) for _, key in others if runs))
            for run, *its_scores in zip(runs, *scores, strict=True):
                if all(its_scores) and run not in seen:
                    seen.add(run)
                    yield run

    def count(self, tags: Sequence[str], edges: Sequence[int] = (0,)) -> list[list[int]]:
        spans = list(zip_longest(edges, (f"({edge}" for edge in edges[1:]), fillvalue="+inf"))
        reads: list[Command] = [("ZCOUNT", f"tag:{tag}", *span) for tag in tags for span in spans]
        counts = iter(self._calls.query(*reads))
        return [[next(counts) for _ in spans] for _ in tags]

    def causes(self) -> list[CauseEntry]:
        infos = self.descriptions()
        reads: list[Command] = []
        for cause in infos:
            key = f"tag:{CAUSE}{cause}"
            ends = (key, 0), (key, -1), (f"tag:{FIRST}{cause}", 0)
            reads += [("ZCARD", key), *(("ZRANGE", one, at, at, "WITHSCORES") for one, at in ends)]
        replies, found = iter(self._calls.query(*reads)), []
        for cause, info in infos.items():
            runs, times = next(replies), [number(one[1]) for one in islice(replies, 3) if one]
            if runs:
                found += [CauseEntry(readable(cause), readable(info), runs, min(times), times[1])]
        return found

    def overlaps(self, cause: str) -> dict[str, int]:
        """It reads another cause whole, or looks its own runs up in one that is much larger."""
        keys = {one: f"tag:{CAUSE}{one}" for one in (cause, *self.descriptions())}
        sizes = self._calls.query(*(("ZCARD", key) for key in keys.values()))
        mine = _pages(keys[cause], sizes[0])
        runs = [*{run for page in mine for run in self._calls.query(page)[0]}]
        own, found, reads, weight = set(runs), Counter[str](), list[tuple[str, Command]](), 0

        def read() -> None:
            replies = self._calls.query(*(command for _, command in reads))
            for (other, (name, *_)), reply in zip(reads, replies, strict=True):
                shared = own.intersection(reply) if name == "ZRANGE" else [*filter(None, reply)]
                found[readable(other)] += len(shared)
            reads.clear()

        for (other, key), size in [*zip(keys.items(), sizes, strict=True)][1:]:
            starts = range(0, len(runs), _WALK)
            scores = (("ZMSCORE", key, *runs[at : at + _WALK]) for at in starts)
            for command in _pages(key, size) if size <= 2 * len(runs) else scores:
                reads.append((other, command))
                if (weight := weight + min(size, 2 * len(runs), _WALK)) >= _WALK:
                    weight = 0
                    read()
        read()
        return dict(+found)

    def descriptions(self) -> dict[str, str]:
        return pairs(*self._calls.query(("HGETALL", "causes")))

    def redescribe(self, cause: str, old: str, new: str) -> None:
        same: list[tuple[str, Command]] = [(old, ("HGET", "causes", cause))]
        self._calls.commit([Guarded(same, [("HSET", "causes", cause, new)])])

    def counters(self) -> dict[str, int]:
        found = pairs(*self._calls.query(("HGETALL", "counters")))
        return {readable(name): number(value) for name, value in found.items()}

    def tidy(self, age: int) -> None:
        _, dead, cursor = self._calls.query(
            ("ZREMRANGEBYSCORE", "forbidden", "-inf", FromNow(-age)),
            (*_DEAD, "WITHSCORES"),
            ("GET", "scrub"),
        )
        writes = [
            Guarded(
                [(lease, ("ZSCORE", "leases", worker_id)), ("0", ("SCARD", f"held:{worker_id}"))],
                [("ZREM", "leases", worker_id), ("HDEL", "workers", worker_id)],
            )
            for worker_id, lease in pairs(dead).items()
        ]
        self._calls.commit(writes)
        if cursor is not False:
            self._scrub(cursor if cursor.isascii() and cursor.isdecimal() else "0")
        packing.forget_unused_frames(self._calls)

    def _scrub(self, cursor: str) -> None:
        """Takes the entries of evicted runs out of one page of the index of ids."""
        [(cursor, page)] = self._calls.query(("ZSCAN", "ids", cursor, "COUNT", 2000))
        writes = [
            Guarded([("0", ("EXISTS", f"run:{one.rpartition(SEP)[2]}"))], [("ZREM", "ids", one)])
            for one in pairs(page)
        ]
        self._calls.commit(
            [*writes, ("DEL", "scrub") if cursor == "0" else ("SET", "scrub", cursor)]
        )

    def set_budget(self, room: int, limit: int) -> None:
        # The script compares these with the runs' bytes alone.
        [(frames, count)] = self._calls.do(("HMGET", "usage", "frames", "tombstones"))
        rest = number(frames) + tombstones.size(number(count))
        self._calls.force(("HSET", "usage", "room", room - rest, "limit", limit - rest))

    def add_losses(self, runs: int) -> None:
        self._calls.force(("HINCRBY", "usage", "lost", runs), ("HSET", "usage", "lost_at", NOW))

    def losses(self) -> Losses:
        [found] = self._calls.do(("HMGET", "usage", "lost", "lost_at"))
        return Losses(*map(number, found))

    def namespaces(self) -> list[str]:
        start = self._calls.prefix.encode().removesuffix(b":").rpartition(b":")[0] + b":"
        end = f":{_RUNNING}".encode()
        keys = self._calls.scan(re.sub(rb"([][*?\\])", rb"\\\1", start) + b"*" + end)
        names = {key[len(start) : -len(end)].decode(errors="replace") for key in keys}
        if self._calls.own_slot:
            names = {name.strip("{}") for name in names}
        return sorted(unquote(name) for name in names if ":" not in name)

    def usage(self) -> Usage:
        totals, running, sample = self._calls.query(
            ("HMGET", "usage", *_PARTS), ("ZCARD", _RUNNING), ("ZRANDMEMBER", _RUNNING, 100)
        )
        # Below zero, the count went missing and runs that it had covered were dropped since.
        wrong = [part for part, total in zip(_PARTS, totals, strict=True) if number(total) < 0]
        self._calls.do(*(("HDEL", "usage", part) for part in wrong))
        rows, saved, frames, count = (max(0, number(total)) for total in totals)
        sizes = self._calls.query(*(("HMGET", f"run:{run}", "size", "blob_size") for run in sample))
        sampled = sum(number(size) for both in sizes for size in both)
        memory = self._calls.memory_settings()
        return Usage(
            rows + saved + frames + tombstones.size(count),
            saved,
            number(memory.get("maxmemory")),
            memory.get("maxmemory_policy", ""),
            sampled * running // max(len(sample), 1),
            tombstones.size(count),
        )

    def now(self) -> int:
        return self._calls.timed_query()[1]
