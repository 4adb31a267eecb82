"""Packs a run that has ended badly into a third of the memory, and unpacks it for any change.

Redis keeps a hash in one flat block as long as no value is over 64 bytes. So a packed run is its
usual hash with only short values: the pack in chunks (``z:N``), each id (``i:N``) and task tag
(``u:N``) by itself, and whatever the scripts go by. Those of an older failwell go by the same, so
it still refuses a delayed copy, and prunes the run with the right count of bytes.
"""

from collections.abc import Iterator, Mapping, Sequence

from failwell.core.records import FENCE, STEP
from failwell.core.search import texts
from failwell.store.interface import DISMISSED, SAVED, TASK, UNSUCCESSFUL
from failwell.store.redis.calls import SEP, Calls, Command, Guarded, exact, number
from failwell.store.redis.pack import Pack, summary_in
from failwell.store.redis.runs import (
    BOOKKEEPING,
    CHUNK,
    CUTTINGS,
    HEAD_CHUNKS,
    IDS,
    PACKED,
    STAND_IN,
    TASK_TAG,
    StoredRun,
    ids_field,
)

#: Redis's default bounds of a flat hash.
_SHORT, _FEW = 64, 128
#: In bytes. Larger blobs stay where they are, and a larger run is not worth the wait.
_SMALL_BLOBS, _LARGEST_RUN = 64 * 1024, 4 * 1024**2
#: An entry of a sorted set, beside its text: a node, a slot of the hash table, and a bucket or two.
_INDEX_ENTRY = 100
#: Keeps an older failwell from taking the run for one in which nothing went wrong.
_STAND_IN_RECORD = b'{"id":"packed","task":"(upgrade failwell)","state":"failed"}'

Entries = dict[bytes, bytes]


def _cost(length: int) -> int:
    """As in ``lua/run.lua``, which takes off the same when the entry goes."""
    return length + length // 8 + 96


def _allocated(length: int) -> int:
    """jemalloc has four sizes to each doubling."""
    step = max(16, 1 << max(0, (length - 1).bit_length() - 3))
    return -(-length // step) * step


def _is_flat(entries: Entries, more: int = 0) -> bool:
    short = all(len(name) <= _SHORT and len(value) <= _SHORT for name, value in entries.items())
    return short and len(entries) + more <= _FEW


def _size(calls: Calls, run: StoredRun, entries: Entries) -> int:
    if _is_flat(entries, 2):
        size = _allocated(40 + sum(len(name) + len(value) + 5 for name, value in entries.items()))
    else:
        size = 200 + sum(_allocated(len(value) + 6) + 80 for value in entries.values())
    key = 64 + _allocated(len(calls.prefix) + len(run.id) + 8)
    tags = len(run.tags) + 3 + (DISMISSED in run.hash)
    members = [len(run.id)] * tags + [len(id) + len(run.id) + 1 for id in run.ids]
    return size + key + sum(_INDEX_ENTRY + _allocated(length + 4) for length in members)


def _overhead_of_blobs(blob_size: int) -> int:
    """Their key, and the rounding of one large blob where that is more than ``_cost`` allows."""
    return blob_size and 400 + max(0, _allocated(blob_size * 8 // 9) - blob_size)


def _encoded(entries: Mapping[str, str]) -> Entries:
    return {exact(name): exact(value) for name, value in entries.items()}


def _rewrite(run: StoredRun, entries: Entries, size: int, blob_size: int) -> Iterator[Command]:
    key = f"run:{run.id}"
    flat = [part for entry in entries.items() for part in entry]
    yield "DEL", key
    for start in range(0, len(flat), 1000):
        yield "HSET", key, *flat[start : start + 1000]
    for name, part, new in (("size", "rows", size), ("blob_size", "saved", blob_size)):
        if new:
            yield "HSET", key, name, new
        if change := new - number(run.hash.get(name)):
            yield "HINCRBY", "usage", part, change


def _is_worth_packing(run: StoredRun) -> bool:
    record = run.record()
    if record is None or record.damaged or run.packed or record.head.state == "running":
        return False
    return number(run.hash.get("size")) <= _LARGEST_RUN


def pack(calls: Calls, runs: Sequence[StoredRun]) -> None:
    chosen = [run for run in runs if _is_worth_packing(run)]
    small = [run for run in chosen if number(run.hash.get("blob_size")) <= _SMALL_BLOBS]
    found = calls.do(*(("HGETALL", f"saved:{run.id}") for run in small))
    blobs = {
        run.id: dict(zip((n.decode(errors="replace") for n in flat[::2]), flat[1::2], strict=True))
        for run, flat in zip(small, found, strict=True)
    }
    writes: list[Guarded] = []
    frames: dict[str, Pack] = {}
    for run in runs:
        commands: list[Command] = [("ZREM", f"tag:{SAVED}", run.id)]
        if _is_worth_packing(run):
            packed, entries = _packed(run, blobs.get(run.id, {}))
            blob_size = 0 if run.id in blobs else number(run.hash.get("blob_size"))
            size = _size(calls, run, entries) + _overhead_of_blobs(blob_size)
            commands += _rewrite(run, entries, size, blob_size)
            if run.id in blobs:
                commands.append(("DEL", f"saved:{run.id}"))
            if DISMISSED in run.hash:
                commands.append(("ZADD", f"tag:{DISMISSED}", "NX", run.now, run.id))
            if packed.frames:
                frames[packed.frames_id] = packed
        writes.append(Guarded(run.unchanged, commands))
    for name, packed in frames.items():
        data = packed.encode_frames()
        keep: list[Command] = [("HSET", "frames", name, data)]
        keep.append(("HINCRBY", "usage", "frames", _frames_cost(data)))
        writes.append(Guarded([("0", ("HEXISTS", "frames", name))], keep))
        writes.append(Guarded((), [("ZADD", "frames:used", "GT", runs[0].now, name)]))
    calls.commit(writes)


def _packed(run: StoredRun, blobs: dict[str, bytes]) -> tuple[Pack, Entries]:
    plain, fields = dict[str, str](), dict[str, str]()
    for name, value in run.hash.items():
        if name.startswith((STEP, FENCE)) or name in ("state", "created", "updated", "task"):
            plain[name] = value
        elif name not in BOOKKEEPING and not name.startswith(IDS):
            (fields if Pack.can_hold(name, value) else plain)[name] = value
    tasks = [tag.removeprefix(TASK) for tag in run.tags if tag.startswith(TASK)]
    plain |= {f"{TASK_TAG}{n}": task for n, task in enumerate(tasks)}
    plain |= {f"{IDS}{n}": id for n, id in enumerate(run.ids)}
    plain["tags"] = "".join(SEP + tag for tag in run.tags if not tag.startswith(TASK))
    plain["book"] = run.hash["book"]
    packed = Pack.of(fields.pop("summary", ""), fields, blobs)
    data, head = packed.encode(), HEAD_CHUNKS * _SHORT
    if summary_in(data[:head]) != packed.summary:
        plain["summary"] = packed.summary
    entries = _encoded(plain) | {STAND_IN.encode(): _STAND_IN_RECORD}
    # Beside the pack, since a search has no time to inflate each.
    cuttings = exact(texts.cut(run.hash))
    if _is_flat(entries, (len(data) + len(cuttings)) // _SHORT + 4):
        chunks = _chunks(CHUNK, data) | _chunks(CUTTINGS, cuttings)
    else:
        chunks = {PACKED: data[:head], f"{CHUNK}{HEAD_CHUNKS}": data[head:]}
        chunks[CUTTINGS + "0"] = cuttings
    return packed, entries | {name.encode(): chunk for name, chunk in chunks.items()}


def _chunks(prefix: str, data: bytes) -> dict[str, bytes]:
    starts = enumerate(range(0, len(data), _SHORT))
    return {f"{prefix}{number}": data[at : at + _SHORT] for number, at in starts}


def fetch_frames(calls: Calls, run: StoredRun) -> None:
    if run.pack.frames_id and not run.pack.frames:
        [data] = calls.do(("HGET", "frames", run.pack.frames_id))
        run.pack.decode_frames(data or b"")


def unpack(calls: Calls, run: StoredRun) -> None:
    """Does nothing if the run has changed since it was read."""
    if not run.packed:
        return
    fetch_frames(calls, run)
    dropped = (CHUNK, CUTTINGS, TASK_TAG, IDS, STAND_IN)
    plain = run.pack.whole_fields() | {"summary": run.pack.summary}
    plain |= {name: value for name, value in run.hash.items() if not name.startswith(dropped)}
    plain |= ids_field(run.ids) | {"tags": "".join(SEP + tag for tag in run.tags)}
    entries = _encoded({name: plain[name] for name in plain if name not in ("size", "blob_size")})
    # The same sum as the scripts would have come to.
    size = 1100 + 150 * len(run.tags) + sum(_cost(len(value)) for value in entries.values())
    size += sum(len(id) + len(run.id) + 111 for id in run.ids)
    blobs = {name: blob for name, blob in run.pack.blobs.items() if name not in run.blob_names}
    blob_size = number(run.hash.get("blob_size")) + sum(_cost(len(one)) for one in blobs.values())
    commands = [*_rewrite(run, entries, size, blob_size)]
    commands += [("HSET", f"saved:{run.id}", name, blob) for name, blob in blobs.items()]
    if blob_size and run.hash.get("state") not in ("running", "succeeded"):
        commands.append(("ZADD", f"tag:{SAVED}", run.now, run.id))
    calls.commit([Guarded(run.unchanged, commands)])


def _frames_cost(data: bytes) -> int:
    return _cost(len(data)) + 200


def forget_unused_frames(calls: Calls) -> None:
    """A run is packed after it has ended, so frames last used before the oldest ended are free."""
    oldest, least_used = calls.do(
        ("ZRANGE", f"tag:{UNSUCCESSFUL}", 0, 0, "WITHSCORES"),
        ("ZRANGE", "frames:used", 0, 199, "WITHSCORES"),
    )
    used = zip(least_used[::2], least_used[1::2], strict=True)
    free = {name: when for name, when in used if not oldest or float(when) < float(oldest[1])}
    if not free:
        return
    [found] = calls.do(("HMGET", "frames", *free))
    writes = []
    for (name, when), data in zip(free.items(), found, strict=True):
        commands: list[Command] = [("HDEL", "frames", name), ("ZREM", "frames:used", name)]
        if data:
            commands.append(("HINCRBY", "usage", "frames", -_frames_cost(data)))
        writes.append(Guarded([(when.decode(), ("ZSCORE", "frames:used", name))], commands))
    calls.commit(writes)
