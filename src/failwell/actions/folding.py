"""Keeps the record of a run that never ends within bounds."""

import time
from weakref import WeakKeyDictionary

from failwell.actions.eviction import all_upgraded
from failwell.actions.site import Site
from failwell.actions.tombstones import Mourning
from failwell.journal.store import Change, Store
from failwell.model import lineage, records
from failwell.model.records import Head

#: In seconds: the least time between two looks at a run.
PAUSE = 2.0
#: A wide run is long to read, so the pause is a second for each so many tokens that stay.
TOKENS_A_SECOND = 50

#: For each run, when it had last changed at the last look, and the time of the next.
_looks: WeakKeyDictionary[Site, dict[str, tuple[int, float]]] = WeakKeyDictionary()


def fold(site: Site, store: Store, head: Head) -> None:
    """For a run that is due for a sweep."""
    looks = _looks.setdefault(site, {})
    seen, next_look = looks.get(head.id, (0, 0.0))
    if head.state != "running" or head.updated - head.created < PAUSE * 1000:
        return
    if head.updated == seen or time.monotonic() < next_look or not (record := store.load(head.id)):
        return
    found = lineage.fold(record) if len(record.tokens) > 2 * records.ATTEMPTS else lineage.Fold()
    if len(looks) > 10_000:
        looks.clear()
    pause = max(PAUSE, (len(record.tokens) - len(found.tokens)) / TOKENS_A_SECOND)
    looks[head.id] = head.updated, time.monotonic() + pause
    if found.tokens and all_upgraded(store):
        store.bury(list(Mourning(site, settled=False)(record, found.tokens)))
        # With no version: the run is busy, and nothing changes a token that is spent.
        change = Change(fields=found.fields, forget_tokens=sorted(found.tokens))
        change.forget_ids = found.ids
        store.update(head.id, change)
