"""Keeps the record of a run that never ends within bounds."""

import time
from weakref import WeakKeyDictionary

from failwell.context import AppContext
from failwell.core import records
from failwell.core.records import Head
from failwell.retention import lineage
from failwell.retention.eviction import all_upgraded
from failwell.retention.tombstones import TombstoneMaker
from failwell.store.interface import Change, Store

#: In seconds: the least time between two looks at a run.
PAUSE = 2.0
#: A wide run is long to read, so the pause is a second for each so many steps that stay.
STEPS_A_SECOND = 50

#: For each run, when it had last changed at the last look, and the time of the next.
_looks: WeakKeyDictionary[AppContext, dict[str, tuple[int, float]]] = WeakKeyDictionary()


def fold(context: AppContext, store: Store, head: Head) -> None:
    """For a run that is due for a sweep."""
    looks = _looks.setdefault(context, {})
    seen, next_look = looks.get(head.id, (0, 0.0))
    if head.state != "running" or head.updated - head.created < PAUSE * 1000:
        return
    if head.updated == seen or time.monotonic() < next_look or not (record := store.load(head.id)):
        return
    found = (
        lineage.fold(record)
        if len(record.step_states) > 2 * records.KEPT_ATTEMPTS
        else lineage.Fold()
    )
    if len(looks) > 10_000:
        looks.clear()
    pause = max(PAUSE, (len(record.step_states) - len(found.step_keys)) / STEPS_A_SECOND)
    looks[head.id] = head.updated, time.monotonic() + pause
    if found.step_keys and all_upgraded(store):
        store.add_tombstones(list(TombstoneMaker(context, settled=False)(record, found.step_keys)))
        # With no version: the run is busy, and nothing changes a step that is spent.
        change = Change(
            fields=found.fields, forget_steps=sorted(found.step_keys), forget_ids=found.ids
        )
        store.update(head.id, change)
