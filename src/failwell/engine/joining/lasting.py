"""Keeps the results that a chord still waits to join from a database's cleanup."""

from collections.abc import Iterator
from itertools import count

from celery.backends.base import Backend

from failwell.adapters.results import results_in
from failwell.adapters.results.base import stand_in_id
from failwell.context import AppContext
from failwell.core.records import Record
from failwell.core.report.history import History
from failwell.store.interface import STATE, Store

#: How many runs are listed, and how many results renewed, at a time.
BATCH = 400


def before_cleanup(context: AppContext, backend: Backend) -> None:
    adapter, expires = results_in(backend), backend.prepare_expires(None)
    if not (context.journal and adapter.cleans_up and expires):
        return
    # A younger run has no result that is near its end.
    for run in _running(context.store, min_age=expires * 500):
        graph = History(run).graph
        joins = [name for name, task in graph.tasks.items() if task is None]
        members = [member for join in joins for member in graph.before(join)]
        for start in range(0, len(members), BATCH):
            some = members[start : start + BATCH]
            adapter.renew([*some, *map(stand_in_id, some)])


def _running(store: Store, min_age: float) -> Iterator[Record]:
    old: set[str] = set()
    now = store.now()
    # The pages overlap, since runs end meanwhile.
    for offset in count(0, BATCH // 2):
        heads = store.tagged([STATE + "running"], limit=BATCH, offset=offset)
        old.update(head.id for head in heads if now - head.created >= min_age)
        if len(heads) < BATCH:
            break
    return filter(None, map(store.load, old))
