"""The journal on Redis: the operations on whole runs."""

import time
from collections.abc import Iterator, Sequence

from failwell.core.records import STEP, Record
from failwell.core.step import Close, Event, Update, View
from failwell.store.commit import RunWriter, Settled, must_finish, settle
from failwell.store.interface import DISMISSED, SAVED, Remains, Swap, Tombstone, TombstonesOf
from failwell.store.redis import dropping, packing, tombstones
from failwell.store.redis.calls import Calls, Command, FromNow, readable
from failwell.store.redis.memos import RedisMemos
from failwell.store.redis.pack import Pack
from failwell.store.redis.queries import PAGE, RedisQueries
from failwell.store.redis.runs import PACKED, StoredRun, pairs
from failwell.store.redis.swap import Result
from failwell.store.redis.transaction import RedisTransaction, ResultExists

#: In seconds: for how long the blobs that came with a packed run are as good as a new read.
FRESH = 0.5
#: How many entries of runs make a reply of a moderate size.
_ENTRIES_AT_ONCE = 5000
#: A step that another process ends is never taken off the list of remembered ones.
_MOST_REMEMBERED = 10_000


class RedisStore(RunWriter, RedisQueries, RedisMemos):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        #: The packed run that was loaded last, and when. A resume reads it, then changes it.
        self._loaded: tuple[StoredRun, float] | None = None
        # The guesses: how this process left each step that it holds, and the run it loaded last.
        self._held: dict[tuple[str, str], View] = {}
        self._last_seen: dict[str, View] = {}
        self._last_pack = Pack()

    def _settle(self, event: Event, result: Result | None = None) -> Settled:
        if self._loaded:
            packed, self._loaded = self._recent(event.run), None
            if packed:
                packing.unpack(self._calls, packed)
        if isinstance(event, Update):
            guess = self._last_seen.get(event.run)
        else:
            guess = self._held.pop((event.run, event.step_key), None)
        transaction = RedisTransaction(self._calls, event, guess, self._unpacked, result)
        decision, committed = settled = settle(transaction, event)
        for step_key, new in decision.edit.step_states.items() if decision.edit else ():
            if new.busy:
                if len(self._held) >= _MOST_REMEMBERED:
                    self._held.clear()
                self._held[event.run, step_key] = View(committed.run, {STEP + step_key: new.pack()})
        return settled

    def close_with_result(self, close: Close, result: Result) -> bool | None:
        """Also stores Celery's result. ``None``, and does neither, if there is one already."""
        try:
            return None if self._calls.own_slot else must_finish(self._settle(close, result))
        except ResultExists:
            return None

    def _unpacked(self, run: str) -> StoredRun:
        while True:
            [stored] = self._read([run])
            if not stored.packed:
                return stored
            packing.unpack(self._calls, stored)

    def _recent(self, run: str) -> StoredRun | None:
        stored, when = self._loaded or (None, 0.0)
        return stored if stored and stored.id == run and time.monotonic() - when < FRESH else None

    def _read(self, runs: Sequence[str]) -> list[StoredRun]:
        reads: list[Command] = []
        for run in runs:
            reads += [("HGETALL", f"run:{run}"), ("HKEYS", f"saved:{run}")]
        replies, now = self._calls.timed_query(*reads)
        found = zip(runs, replies[::2], replies[1::2], strict=True)
        return [StoredRun(run, pairs(flat), set(blobs), now) for run, flat, blobs in found]

    def _oldest(
        self, tag: str, keep: int | None, age: int | None, limit: int
    ) -> Iterator[list[StoredRun]]:
        """A tag's runs beyond ``keep`` or ``age``, in pages."""
        key, aged_by = f"tag:{tag}", FromNow(-(age or 0))

        def excess(*more: Command) -> tuple[int, list[list[str]]]:
            total, aged, *rest = self._calls.query(
                ("ZCARD", key), ("ZCOUNT", key, "-inf", aged_by), *more
            )
            beyond = max(0 if keep is None else total - keep, 0 if age is None else aged)
            return min(limit, beyond), rest

        count, _ = excess()
        if count <= 0:
            return
        # Counted again with the runs, since another worker may have dropped some meanwhile.
        count, [oldest] = excess(("ZRANGE", key, 0, count - 1))
        runs = [*oldest][:count]
        page, entries = [], 0
        lengths = self._calls.query(*(("HLEN", f"run:{run}") for run in runs))
        for run, length in zip(runs, lengths, strict=True):
            page.append(run)
            entries += length
            if entries > _ENTRIES_AT_ONCE or run == runs[-1]:
                yield self._read(page)
                page, entries = [], 0

    def load(self, run: str) -> Record | None:
        [stored] = self._read([run])
        if stored.packed:
            self._fetch_frames(stored)
        self._loaded = (stored, time.monotonic()) if stored.packed else None
        self._last_seen = {run: View(stored.view, stored.starting(STEP))}
        return stored.record()

    def _fetch_frames(self, run: StoredRun) -> None:
        """The runs of one cause are often read in a row, and have the same ones."""
        run.pack.share_frames(self._last_pack)
        packing.fetch_frames(self._calls, run)
        self._last_pack = Pack(frames_id=run.pack.frames_id, frames=run.pack.frames)

    def ids(self, run: str) -> list[str]:
        return [readable(id) for id in self._read([run])[0].ids if id]

    def blobs(self, run: str, names: Sequence[str]) -> dict[str, bytes]:
        if not names:
            return {}
        stored = self._recent(run)
        if stored is None or stored.blob_names:
            starts = range(0, len(names), PAGE)
            reads: list[Command] = [
                ("HMGET", f"saved:{run}", *names[at : at + PAGE]) for at in starts
            ]
            *pages, packed = self._calls.do(*reads, ("HEXISTS", f"run:{run}", PACKED))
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

    def trim(
        self,
        tag: str,
        keep: int | None,
        age: int | None,
        limit: int,
        tombstones_of: TombstonesOf | None = None,
    ) -> int:
        dropped, self._loaded = 0, None
        for page in self._oldest(tag, keep, age, limit):
            doomed, left = [], list[Remains]()
            for stored in page:
                record = stored.record()
                if record and not record.may_go_as(tag):
                    if tag == DISMISSED:
                        self._calls.do(("ZREM", f"tag:{tag}", stored.id))
                    continue
                doomed.append(stored)
                left += tombstones_of(record) if tombstones_of and record else ()
            self.add_tombstones(left)
            dropped += dropping.drop(self._calls, doomed, tag)
        return dropped

    def drop(self, run: str, seen: Record | None = None) -> bool:
        self._loaded = None
        while True:
            [stored] = self._read([run])
            state, _, version, _, cancelled, _ = stored.view
            if seen and (not state or version != seen.version or cancelled != seen.cancelled):
                return False
            if dropping.drop(self._calls, [stored]):
                return True

    def add_tombstones(self, remains: Sequence[Remains], /) -> None:
        tombstones.add_tombstones(self._calls, [one for one in remains if type(one) is Tombstone])
        self.swap_memos([one for one in remains if type(one) is Swap])

    def tombstoned(self, run: str, names: Sequence[str]) -> set[str]:
        return tombstones.tombstoned(self._calls, run, names)

    def expire_tombstones(self, before: int, room: int) -> int:
        return tombstones.expire(self._calls, before, room)

    def pack(self, age: int, limit: int) -> int:
        seen = 0
        for page in self._oldest(SAVED, None, age, limit):
            packing.pack(self._calls, page)
            seen += len(page)
        return seen

    def disconnect(self) -> None:
        self._calls.link.disconnect()
