"""Begins a batch, stops one, or lets one go on."""

import time
from collections.abc import Sequence
from dataclasses import replace

from failwell.context import AppContext
from failwell.core.redaction.redact import shorten
from failwell.core.report import audit
from failwell.engine import jobs
from failwell.engine.resume.choice import Options
from failwell.engine.resume.corrections import Arguments
from failwell.engine.resume.typed import Typed
from failwell.operate.batch import record
from failwell.operate.batch.record import LEFT, MEMO, Batch
from failwell.operate.browse import Cause
from failwell.operate.bulk import Action
from failwell.store.interface import Swap

_AS_BEFORE = {"item": "partial", "stopped": "stopped"}


def begin(
    context: AppContext,
    action: Action,
    runs: Sequence[str],
    owner: str,
    about: Cause | Batch | None = None,
) -> Batch:
    """Writes it, for ``owner`` to drive. An action whose id has been used gives the first one."""
    store, now = context.store, context.store.now()
    flags = {**vars(action.options), **vars(action)}
    batch = Batch(
        *(action.id, action.verb, action.by or audit.system_user(), now, LEFT * len(runs)),
        rate=action.rate,
        flags=[name for name, value in flags.items() if value is True],
        corrections=_encode(context, action.options.arguments),
        undoes=action.undoes,
        owner=owner,
        held_until=now + jobs.LEASE,
    )
    if isinstance(about, Cause):
        text, as_before = shorten(f"{about.type} in {about.task}", 300), _AS_BEFORE.get(about.kind)
        batch = replace(batch, cause=about.id, about=text, as_before=as_before or "")
    elif about:
        batch = replace(batch, cause=about.cause, about=about.about)
    # The job first: whatever of the rest gets written, a worker will see to it.
    store.swap_memos([jobs.timed(job_of(batch.id), jobs.LEASE)])
    if not all(store.swap_memos([Swap(MEMO, batch.id, "", batch.dump())])):
        return record.read(store, batch.id) or batch
    record.write_runs(store, batch.id, runs)
    if other := record.enlist(store, batch):
        why = f"A {other.verb} of this cause by {other.by} began first, so nothing was changed."
        return stop(context, batch.id, why) or batch
    return record.change(store, batch.id, Batch.make_ready) or batch


def job_of(id: str) -> jobs.Job:
    return jobs.Job("", "batch", id)


def action_of(context: AppContext, batch: Batch) -> Action:
    def on(name: str) -> bool:
        return name in batch.flags

    options = Options(on("rerun_lost"), on("rerun_expired"))
    return Action(
        batch.verb,
        replace(options, arguments=_decode(context, batch.corrections)),
        terminate=on("terminate"),
        unseen=on("unseen"),
        cause=batch.cause or None,
        by=batch.by,
        id=batch.id,
        undoes=batch.undoes,
    )


def _encode(context: AppContext, arguments: Arguments) -> str:
    rows = [
        [step, name, *((one.text, one.guess) if isinstance(one, Typed) else (None, one))]
        for step, values in arguments.items()
        for name, one in values.items()
    ]
    return context.payloads.encode_corrections(rows) if rows else ""


def _decode(context: AppContext, text: str) -> Arguments:
    found: dict[str | None, dict[str, object]] = {}
    for step, name, typed, value in context.payloads.decode_corrections(text) if text else ():
        found.setdefault(step, {})[name] = value if typed is None else Typed(typed, value)
    return found


def dismissed_by(context: AppContext, batch: Batch) -> list[str]:
    done = batch.positions(record.DONE) if batch.verb == "dismiss" else []
    return [*record.runs_at(context.store, batch.id, done).values()]


def rival(context: AppContext, cause: str) -> Batch | None:
    return record.rival(record.listed(context.store, only_open=True), cause)


def give_way(context: AppContext, other: Batch, action: Action) -> None:
    by = action.by or audit.system_user()
    stop(context, other.id, f"{by} stopped it, to {action.verb} the cause instead.")


def stop(context: AppContext, id: str, why: str) -> Batch | None:
    """Returns once no further run will be touched."""
    store = context.store
    batch = record.change(store, id, lambda one: one.stop(why))
    while batch and batch.in_hand and store.now() < batch.held_until:
        time.sleep(0.05)
        batch = record.read(store, id)
    return batch
