"""Gives a run its causes, and sends ``cause_opened`` for those that were quiet until now.

Only the store's answer says whether a cause has opened. So wherever one may, a job for its alert
is written with the change, and is dropped again if another run came first.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

from failwell import points, signals
from failwell.context import AppContext
from failwell.core.records import Record, dump
from failwell.core.report.verdict import EXPECTED
from failwell.core.ticket import fresh
from failwell.engine import jobs
from failwell.engine.jobs import Job
from failwell.store.interface import CAUSE, Change, Store, Updated


def update(
    context: AppContext,
    store: Store,
    record: Record,
    change: Change,
    causes: Mapping[str, Mapping[str, str]],
    version: int | None = None,
) -> Updated | None:
    """As ``Store.update``, and replaces the run's causes with these, by their ids."""
    quiet_for = int(context.settings.alert_again_after * 1000)
    infos = {name: dump(cause) for name, cause in causes.items()}
    run, since = record.head.id, record.now - quiet_for
    # A run that fails again joins its cause anew. One that stays stalled does not.
    joined = [
        name
        for name, cause in causes.items()
        if cause["kind"] not in EXPECTED and (change.state or CAUSE + name not in record.tags)
    ]
    owed = [
        Job(run, "alert", f"{name}:{fresh(4)}")
        for name in joined
        if not store.tagged([CAUSE + name], since, limit=1)
    ]
    memos = [*change.memos, *(jobs.timed(job, context.lease) for job in owed)]
    change = replace(change, causes=infos, quiet_for=quiet_for, memos=memos)
    if (updated := store.update(run, change, version)) is None:
        return None
    for name in joined:
        if name in updated.opened:
            _send(context, run, causes[name])
    if owed:
        store.swap_memos([jobs.put_off(job, None) for job in owed])
    return updated


def take_up(context: AppContext, record: Record, job: Job) -> None:
    """A cause that has gone meanwhile needs no alert."""
    for cause in context.store.causes():
        if cause.id == job.name.partition(":")[0]:
            _send(context, job.run, json.loads(cause.info))


def _send(context: AppContext, run: str, cause: Mapping[str, str]) -> None:
    points.reach("before alerting")
    signals.cause_opened.send(sender=context.app, cause=cause, run_id=run)
