"""Tombstones on Redis: records of 16 bytes, appended to one of 1,024 strings.

A key for each would take ten times as much. ``lua/run.lua`` looks them up.
"""

import struct
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha1

from failwell.store.interface import Tombstone
from failwell.store.redis.calls import SEP, Calls, Command, Guarded

SHARDS = 1024
#: A digest of the run and the name, the last attempt that is over, and the minute when it may go.
_RECORD = struct.Struct(">8sII")
_LARGEST = 2**32 - 1
_MINUTE = 60_000
#: In bytes. Redis may double a string that is appended to.
_EACH, _EACH_SHARD = 2 * _RECORD.size, 140
_READ_TOGETHER = 32


def size(count: int) -> int:
    return count * _EACH + min(count, SHARDS) * _EACH_SHARD


def place(run: str, name: str) -> tuple[str, bytes]:
    digest = sha1(f"{run}{SEP}{name}".encode(), usedforsecurity=False).hexdigest()
    return f"tombstones:{int(digest[:3], 16) % SHARDS}", bytes.fromhex(digest[3:19])


def add_tombstones(calls: Calls, tombstones: Sequence[Tombstone]) -> None:
    shards: dict[str, bytes] = defaultdict(bytes)
    for run, name, attempt_number, until in tombstones:
        key, mark = place(run, name)
        shards[key] += _RECORD.pack(
            mark, min(attempt_number, _LARGEST), min(until // _MINUTE, _LARGEST)
        )
    if shards:
        appends: list[Command] = [("APPEND", key, records) for key, records in shards.items()]
        calls.force(*appends, ("HINCRBY", "usage", "tombstones", len(tombstones)))


def tombstoned(calls: Calls, run: str, names: Sequence[str]) -> set[str]:
    places = [place(run, name) for name in names]
    shards = calls.do(*(("GET", key) for key, _ in places))
    found = zip(names, places, shards, strict=True)
    return {name for name, (_, mark), shard in found if mark in (shard or b"")}


def expire(calls: Calls, before: int, room: int) -> int:
    """Where there is no room for all, those go that would go soonest."""
    most = max(1, (room // SHARDS - _EACH_SHARD) // _EACH)
    early = 0
    for first in range(0, SHARDS, _READ_TOGETHER):
        keys = [f"tombstones:{number}" for number in range(first, first + _READ_TOGETHER)]
        writes, excess = [], []
        for key, shard in zip(keys, calls.do(*(("GET", key) for key in keys)), strict=True):
            count = len(shard or b"") // _RECORD.size
            records = _RECORD.iter_unpack((shard or b"")[: count * _RECORD.size])
            wanted = [record for record in records if record[2] >= before // _MINUTE]
            kept = sorted(wanted, key=lambda record: record[2])[-most:]
            if len(kept) < count:
                rest = b"".join(_RECORD.pack(*record) for record in kept)
                write: Command = ("SET", key, rest) if rest else ("DEL", key)
                counted: Command = ("HINCRBY", "usage", "tombstones", len(kept) - count)
                writes.append(Guarded([(str(len(shard)), ("STRLEN", key))], [write, counted]))
                excess.append(len(wanted) - len(kept))
        early += sum(n for n, made in zip(excess, calls.commit(writes), strict=True) if made)
    return early
