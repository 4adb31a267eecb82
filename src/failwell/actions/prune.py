"""Keeps the journal within its bounds."""

from failwell.actions.site import Site, logger
from failwell.journal.store import SAVED, STATE, UNSUCCESSFUL, Store

#: Runs dropped in one operation: few enough not to hold up a Redis that is also the broker.
BATCH = 200
SUCCEEDED = STATE + "succeeded"


def prune(site: Site, store: Store) -> None:
    settings = site.settings
    _trim(store, SUCCEEDED, settings.keep_succeeded, settings.keep_succeeded_for)
    _trim(store, UNSUCCESSFUL, None, settings.keep_unsuccessful_for)
    _cap_unsuccessful(store, settings.keep_unsuccessful)
    _cap_bytes(site, store)
    store.tidy(int(settings.keep_silent_for * 1000))


def _trim(store: Store, tag: str, keep: int | None, seconds: float | None = None) -> int:
    age, total = None if seconds is None else int(seconds * 1000), 0
    while True:
        total += (dropped := store.trim(tag, keep, age, BATCH))
        if dropped < BATCH:
            return total


def _cap_unsuccessful(store: Store, cap: int) -> None:
    [total], [stopped] = store.count([UNSUCCESSFUL, STATE + "stopped"])
    if total <= cap:
        return
    dropped = _trim(store, STATE + "stopped", max(0, stopped - (total - cap)))
    dropped += _trim(store, UNSUCCESSFUL, cap)
    if dropped:
        logger.warning(
            "The journal dropped %d unsuccessful runs, stopped ones first, to keep to %d. They can "
            "no longer be resumed. Raise failwell_keep_unsuccessful to keep more.",
            dropped,
            cap,
        )


def _cap_bytes(site: Site, store: Store) -> None:
    usage = store.usage()
    if usage.maxmemory is None:
        return
    budget = site.settings.byte_budget(usage.maxmemory)
    # Stops short of the limit, to leave room for what comes before the next pruning.
    target, lost = budget * 0.9, {SAVED: 0, UNSUCCESSFUL: 0, SUCCEEDED: 0}
    while usage.bytes > target:
        # Messages go first, but not to make room for the records of runs that went well.
        order = [SAVED, SUCCEEDED] if usage.saved * 2 > usage.bytes else [SUCCEEDED, SAVED]
        for tag in (*order, UNSUCCESSFUL):
            [[runs]] = store.count([tag])
            share = (usage.bytes - target) / usage.bytes
            limit = max(1, min(BATCH, int(runs * share / 2)))
            if dropped := store.trim(tag, 0, None, limit, blobs_only=tag == SAVED):
                lost[tag] += dropped
                break
        else:
            break
        usage = store.usage()
    if lost[SAVED] or lost[UNSUCCESSFUL]:
        logger.warning(
            "The journal dropped the saved messages of its %d oldest runs, and %d unsuccessful "
            "runs, to stay under %d bytes. They can no longer be resumed. Raise failwell_max_bytes "
            "to keep more.",
            lost[SAVED],
            lost[UNSUCCESSFUL],
            budget,
        )
