"""Keeps the journal within its bounds."""

import time
from collections import Counter
from weakref import WeakKeyDictionary

from failwell.actions.site import Site, logger
from failwell.journal.store import SAVED, STATE, UNSUCCESSFUL, Store, Usage

#: Runs dropped in one operation: few enough not to hold up a Redis that is also the broker.
BATCH = 200
#: In seconds. A journal that is full drops something at every pruning.
WARN_EVERY = 60.0
SUCCEEDED, STOPPED = STATE + "succeeded", STATE + "stopped"
_CAPPED = "capped"
#: Runs counted for each second of pause: SQL has to read them all to count them.
COUNT_RATE = 5000


class _Memory:
    """What one worker's prunings pass on to each other."""

    def __init__(self) -> None:
        #: The runs that the caps have hit since the last warning.
        self.lost: Counter[str] = Counter()
        self.next_warning = self.next_count = 0.0


_memories: WeakKeyDictionary[Site, _Memory] = WeakKeyDictionary()


def prune(site: Site, store: Store) -> None:
    settings, memory, now = site.settings, _memories.setdefault(site, _Memory()), time.monotonic()
    _trim(store, SUCCEEDED, settings.keep_succeeded, settings.keep_succeeded_for)
    _trim(store, UNSUCCESSFUL, None, settings.keep_unsuccessful_for)
    if now >= memory.next_count:
        [[total]] = store.count([UNSUCCESSFUL])
        memory.next_count = now + total // COUNT_RATE
        if total > settings.keep_unsuccessful:
            memory.lost[_CAPPED] += _cap_unsuccessful(store, settings.keep_unsuccessful)
    usage = store.usage()
    budget = settings.byte_budget(usage.maxmemory or 0)
    if usage.maxmemory is not None:
        memory.lost += _cap_bytes(store, usage, budget)
    store.tidy(int(settings.keep_silent_for * 1000))
    if any(memory.lost.values()) and now >= memory.next_warning:
        _warn(memory.lost, settings.keep_unsuccessful, budget)
        memory.lost, memory.next_warning = Counter(), now + WARN_EVERY


def _trim(store: Store, tag: str, keep: int | None, seconds: float | None = None) -> int:
    age, total = None if seconds is None else int(seconds * 1000), 0
    while True:
        total += (dropped := store.trim(tag, keep, age, BATCH))
        if dropped < BATCH:
            return total


def _cap_unsuccessful(store: Store, cap: int) -> int:
    [total], [stopped] = store.count([UNSUCCESSFUL, STOPPED])
    if total <= cap:
        return 0
    dropped = _trim(store, STOPPED, max(0, stopped - (total - cap)))
    # Otherwise any excess is new, and the next pruning takes it from the stopped runs.
    return dropped + (_trim(store, UNSUCCESSFUL, cap) if total - stopped > cap else 0)


def _cap_bytes(store: Store, usage: Usage, budget: int) -> Counter[str]:
    lost = Counter({SAVED: store.ration(budget)})
    # Stops short of the limit, to leave room for what comes before the next pruning.
    target = budget * 0.9
    while usage.bytes > target:
        for tag in _to_give_up(usage, target):
            [[runs]] = store.count([tag])
            share = (usage.bytes - target) / usage.bytes
            limit = max(1, min(BATCH, int(runs * share / 2)))
            if dropped := store.trim(tag, 0, None, limit, blobs_only=tag == SAVED):
                if tag != SUCCEEDED:
                    lost[SAVED if tag == SAVED else UNSUCCESSFUL] += dropped
                break
        else:
            break
        usage = store.usage()
    return lost


def _to_give_up(usage: Usage, target: float) -> list[str]:
    """Messages go first, but not to make room for the records of runs that went well.

    Records never go for the sake of running steps' messages, which will soon be gone.
    """
    records = usage.bytes - usage.saved
    if records <= target / 2:
        return [SAVED]
    return [SUCCEEDED, SAVED, *([STOPPED, UNSUCCESSFUL] if records > target else [])]


def _warn(lost: Counter[str], cap: int, budget: int) -> None:
    if lost[_CAPPED]:
        logger.warning(
            "The journal dropped %d unsuccessful runs, stopped ones first, to keep to %d. They can "
            "no longer be resumed. Raise failwell_keep_unsuccessful to keep more.",
            lost[_CAPPED],
            cap,
        )
    if lost[SAVED] or lost[UNSUCCESSFUL]:
        logger.warning(
            "The journal dropped the saved messages of its %d oldest runs, and %d unsuccessful "
            "runs, to stay under %d bytes. They can no longer be resumed. Raise failwell_max_bytes "
            "to keep more.",
            lost[SAVED],
            lost[UNSUCCESSFUL],
            budget,
        )
