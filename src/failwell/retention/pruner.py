"""Keeps the journal within its bounds."""

import time
from collections import Counter
from weakref import WeakKeyDictionary

from failwell.context import AppContext, logger
from failwell.core.report import phrases
from failwell.retention import cancels, eviction, keys
from failwell.retention.eviction import BATCH, FAILED, ROLLED_BACK, RUNNING, STUBS, SUCCEEDED
from failwell.retention.tombstones import TombstoneMaker
from failwell.store import spool
from failwell.store.interface import DISMISSED, UNSUCCESSFUL, Store

#: In seconds. A journal that is full drops something at every pruning.
WARN_EVERY = 60.0
#: In seconds: how long one pruning packs, or gives up runs, before the other chores get a turn.
PATIENCE = 1.5
#: In milliseconds. A run that has just ended may have handlers to send, or be resumed at once.
PACK_AFTER = 1000
#: In seconds. A Redis broker brings messages back only while a worker runs, so tombstones expire
#: only once this one has run for so long; and then as often.
EXPIRE_EVERY = 300.0
#: The share of the budget that tombstones may take.
FOR_TOMBSTONES = 0.25
#: Runs counted for each second of pause: SQL has to read them all to count them.
COUNT_RATE = 5000
_SPOOLED_FOR = spool.MAX_DAYS * 86_400_000
_TOMBSTONES = "tombstones"


class _Memory:
    """What one process's prunings pass on to each other."""

    def __init__(self) -> None:
        #: What the bounds have hit since the last warning.
        self.dropped: Counter[str] = Counter()
        #: The journal's count of lost runs when this process last spoke of it.
        self.losses: int | None = None
        self.started = self.expired = time.monotonic()
        self.next_warning = self.next_error = self.next_count = self.next_look = 0.0


_memories: WeakKeyDictionary[AppContext, _Memory] = WeakKeyDictionary()


def prune(context: AppContext, store: Store) -> None:
    settings, memory, now = (
        context.settings,
        _memories.setdefault(context, _Memory()),
        time.monotonic(),
    )
    tombstones_of = TombstoneMaker(context, settled=now - memory.started >= EXPIRE_EVERY)
    if memory.losses is None:
        losses = store.losses()
        memory.losses = losses.runs if store.now() - losses.last > WARN_EVERY * 1000 else 0
    age = int(settings.keep_succeeded_for * 1000)
    eviction.trim(store, SUCCEEDED, settings.keep_succeeded, age, tombstones_of)
    eviction.trim(
        store, UNSUCCESSFUL, None, int(settings.keep_unsuccessful_for * 1000), tombstones_of
    )
    # For as long as another host's spool, or a broker, may bring something of the run back.
    eviction.trim(store, STUBS, None, max(tombstones_of.long, _SPOOLED_FOR), tombstones_of)
    if now >= memory.next_count:
        [[total]] = store.count([UNSUCCESSFUL])
        memory.next_count = now + total // COUNT_RATE
        if total > settings.keep_unsuccessful:
            memory.dropped += eviction.cap_count(store, settings.keep_unsuccessful, tombstones_of)
    usage = store.usage()
    budget = settings.byte_budget(usage.maxmemory or 0)
    room = int(FOR_TOMBSTONES * budget)
    if usage.tombstones > room or now - memory.expired >= EXPIRE_EVERY:
        memory.expired, before = now, store.now() if tombstones_of.settled else 0
        memory.dropped[_TOMBSTONES] += store.expire_tombstones(before, int(0.9 * room))
    if usage.maxmemory is not None:
        store.set_budget(int(eviction.FOR_WAITING * budget), budget)
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and eviction.all_upgraded(store):
            if store.pack(PACK_AFTER, BATCH) < BATCH:
                break
        memory.dropped += eviction.make_room(context, store, PATIENCE, tombstones_of)
    keys.expire(store, PATIENCE / 3)
    cancels.expire(store)
    store.tidy(int(settings.keep_silent_for * 1000))
    bounds = f"failwell_keep_unsuccessful ({settings.keep_unsuccessful:,})"
    if usage.maxmemory is not None:
        bounds = f"failwell_max_bytes ({phrases.size(budget)}) or {bounds}"
    _tell(store, memory, bounds)


def _tell(store: Store, memory: _Memory, bounds: str) -> None:
    now, dropped = time.monotonic(), memory.dropped
    # From the journal, since the process that ends a run may have made room itself.
    if now >= memory.next_error and (lost := store.losses().runs) != memory.losses:
        if (new := lost - (memory.losses or 0)) > 0:
            logger.error(
                "The journal dropped %s, the oldest, because it is full. Those can no longer be "
                "resumed. Resume or dismiss runs, or raise %s.",
                phrases.count(new, "failed run"),
                bounds,
            )
        memory.losses, memory.next_error = lost, now + WARN_EVERY
    ended = sum(
        dropped[tag] for tag in eviction.ORDER if tag not in (ROLLED_BACK, DISMISSED, FAILED)
    )
    parts = [
        ended and f"{ended:,} stopped, cancelled or partial runs, which can no longer be resumed",
        dropped[RUNNING] and f"{dropped[RUNNING]:,} records of waiting runs, which still go on",
        dropped[_TOMBSTONES]
        and f"{dropped[_TOMBSTONES]:,} tombstones early, so a late copy of a message may run",
    ]
    if any(parts) and now >= memory.next_warning:
        what = "; and ".join(str(part) for part in parts if part)
        logger.warning("The journal dropped %s. It is full: raise %s to keep more.", what, bounds)
        memory.dropped, memory.next_warning = Counter(), now + WARN_EVERY


def prune_unattended(context: AppContext, store: Store) -> None:
    """For a process that has published a group: its namespace may have no worker to prune it."""
    memory, now = _memories.setdefault(context, _Memory()), time.monotonic()
    if now < memory.next_look:
        return
    memory.next_look = now + 2
    if store.workers():
        return
    eviction.make_room(context, store)
    if now >= memory.next_count:
        memory.next_count = now + (0 if _drop_silent(context, store) else WARN_EVERY)
    memory.next_look = time.monotonic() + 0.1


def _drop_silent(context: AppContext, store: Store) -> int:
    """No worker has failed these runs, and by now one would have pruned them too."""
    limit = int((context.settings.keep_silent_for + context.settings.keep_unsuccessful_for) * 1000)
    [[old, young]] = store.count([RUNNING], [0, max(1, store.now() - limit)])
    few = min(old, BATCH // 4)
    heads = store.tagged([RUNNING], limit=few, offset=young + old - few) if few else []
    found = filter(None, (store.load(head.id) for head in heads))
    dropped = [
        one.head.id
        for one in found
        if one.silence() > limit and eviction.give_up(context, store, one)
    ]
    if dropped:
        text = "No worker of %r has been alive to end these runs, so they are dropped: %s"
        logger.error(text, context.namespace, ", ".join(dropped))
    return len(dropped)
