"""Ends a run whose last step has closed: its state, its causes and its ``on_end`` handlers."""

from celery import states
from celery.exceptions import ChordError
from kombu.exceptions import EncodeError

from failwell import points
from failwell.adapters import compat
from failwell.adapters.outages import is_outage
from failwell.adapters.results import results_in
from failwell.context import AppContext, logger
from failwell.core import marks, records
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import Sig, join_id
from failwell.core.causes import Error
from failwell.core.payloads import MissingKey
from failwell.core.records import Record, dump
from failwell.core.report import audit, verdict
from failwell.core.report.assemble import Assembly, assemble, flat
from failwell.core.report.run import Step
from failwell.core.report.verdict import Ended, Unjoined, UnknownMember
from failwell.core.states import RunState
from failwell.core.ticket import UNSAVED, digest
from failwell.core.undo import doubts, waves
from failwell.engine import alerts, errbacks, jobs, results
from failwell.engine.containment import Contained
from failwell.engine.jobs import Job
from failwell.engine.partial import carried
from failwell.engine.sending import Sender, sending_as
from failwell.engine.start.handlers import HandlerSender
from failwell.engine.undo import deciding, rolling
from failwell.retention import cancels, eviction
from failwell.settings import LEASES_OF_DOUBT
from failwell.store.interface import Change, Store

#: The fields that an ending takes away.
_OUTDATED = {"dismissed", records.STALLED, records.NOT_UNDONE}


def finish(
    context: AppContext,
    store: Store,
    run_id: str,
    record: Record | None = None,
    body: Sig | None = None,
    settled: bool = False,
) -> bool:
    """False if the run is not over after all. ``body`` is that of its last step's chord."""
    points.reach("before finishing")
    record = record or store.load(run_id)
    if record is None or record.open or record.head.state != "running":
        return False
    assembly = assemble(record)
    if record.is_undoing and waves.due(record, assembly):
        return _undo(context, store, record, Change())
    match verdict.decide(record, assembly, LEASES_OF_DOUBT * context.lease, settled):
        case Ended(state):
            if record.finish_by == records.SWEEP and _lacks_notes(context, store, record, assembly):
                return False
            if state in deciding.ENDINGS and not record.is_undoing and doubts.is_automatic(record):
                return _turn_round(context, store, record, assembly, state)
            return _end(context, store, record, assembly, state)
        case Unjoined(step) if not _may_have_joined(context, record, assembly, step):
            _fail_unjoined(context, store, record, [step, *assembly.after(step.id)], body)
        case UnknownMember(heard):
            error = Error(
                "ChordError", "A member of a chord did not succeed; see the result backend."
            )
            member = AttemptRecord(
                id="unknown",
                task="celery.chord",
                state="failed",
                error=error,
                gap="The journal missed which.",
            )
            change = Change(fields={verdict.UNKNOWN_MEMBER: None if heard else member.dump()})
            store.update(run_id, change, record.version)
        case _:
            return False
    return finish(context, store, run_id)


def _lacks_notes(context: AppContext, store: Store, record: Record, assembly: Assembly) -> bool:
    """If so, the next sweep has another go. A step may have failed in part, unheard."""
    try:
        with Contained("read the notes on", "run", record.head.id, but_outages=True):
            return carried.gather(context, store, record, (one.id for one in assembly.run.steps))
    except Exception as error:
        if not is_outage(error):
            raise
        return assembly.verdict == "succeeded"
    return False


def _turn_round(
    context: AppContext, store: Store, record: Record, assembly: Assembly, state: RunState
) -> bool:
    """For a run with ``roll_back=True``. If it cannot, it ends as any other, and says why."""
    history = assembly.run.history
    if history and history[-1].action == "dismiss":
        why = "it had been dismissed, so somebody may have undone it by hand."
        return _end(context, store, record, assembly, state, {"why": why})
    try:
        with audit.acting_as("failwell"):
            change = deciding.decide(context, store, record, assembly, deciding.Answers())
    except deciding.Refusal as refusal:
        note = {"why": refusal.why}
        if not isinstance(refusal, deciding.NothingToUndo):
            note["task"] = record.head.task or "?"  # Of the cause that calls for a person.
        if ended := _end(context, store, record, assembly, state, note):
            logger.warning("%s", refusal)
        return ended
    return _undo(context, store, record, change)


def _undo(context: AppContext, store: Store, record: Record, change: Change) -> bool:
    """Sends the next undos in place of an ending, after which the record is out of date."""
    if (job := rolling.open_wave(context, store, record, change)) is None:
        return False
    try:
        if rolling.send_wave(context, store, job):
            finish(context, store, job.run)
    except rolling.Postponed as why:
        logger.warning("%s", why)
    return True


def _end(
    context: AppContext,
    store: Store,
    record: Record,
    assembly: Assembly,
    state: RunState,
    not_undone: dict[str, str] | None = None,
) -> bool:
    run = assembly.run
    summary = verdict.summarise(run.id, state, run.steps, run.cause)
    to_mend = [] if state == "rolled_back" else assembly.current
    causes = verdict.causes(to_mend, not_undone or {})
    due = list(jobs.pending(record))
    fields: dict[str, str | None] = dict.fromkeys(record.fields.keys() & _OUTDATED)
    fields |= cancels.recall(store, record, run)
    if not_undone:
        fields[records.NOT_UNDONE] = dump(not_undone)
    ending = f"{'undo' * record.is_undoing}{run.resumes}:{state}"
    if _handlers(record, state) and record.fields.get(records.ANNOUNCED) != ending:
        fields[records.ANNOUNCED] = ending
        due = [*(job for job in due if job.name != ending), Job(run.id, "on_end", ending, summary)]
    change = Change(state=state, summary=dump(summary), fields=fields, due=-1)
    if state == "rolled_back":
        change.blobs.update(dict.fromkeys(record.blobs))
    elif record.is_undoing and state != "partial":
        rolling.fail_unsent(context, assembly)
    elif state not in ("succeeded", "partial") and UNSAVED not in record.flags:
        change.blobs.update(_final_results(context, assembly))
    for job in due:
        change = jobs.scheduled(change, job, context.lease // 3)
    if (updated := alerts.update(context, store, record, change, causes, record.version)) is None:
        return False
    for job in due:
        send_handlers(context, store, record, job)
    if updated.full:
        # A burst of large messages could fill Redis before the next pruning.
        eviction.make_room(context, store)
    return True


def _may_have_joined(context: AppContext, record: Record, assembly: Assembly, body: Step) -> bool:
    """Another copy of a member may have sent the body, and its record may still be in a spool."""
    if assembly.run.resumes:
        return True  # A message from before may have run, and not every backend remembers a join.
    joins, groups = assembly.graph.before(body.id), {one.chord for one in record.attempts.values()}
    with Contained("look for the join of", body.task, body.id):
        adapter = results_in(context.app.backend)
        return any(adapter.has_joined(group) for group in groups if join_id(group) in joins)
    return True


def _fail_unjoined(
    context: AppContext, store: Store, record: Record, doomed: list[Step], body: Sig | None
) -> None:
    """``doomed`` is the body of the chord, and all that follows it."""
    error = ChordError(
        "The chord's members succeeded, but Celery never started its body. Its count of them was "
        "lost: to result_expires, to eviction, or to a restart of the result backend."
    )
    first = doomed[0]
    guess = AttemptRecord(
        id=first.id, task=first.task, state="failed", error=Error("ChordError", str(error))
    )
    change = Change(fields={records.GUESSED + digest(first.id): guess.dump()})
    if store.update(record.head.id, change, record.version):
        with Contained("store the result of", first.task, first.id):
            for step in doomed:
                results.store_by_id(context, step.id, step.task, states.FAILURE, error)
        if body:
            with sending_as(Sender(context, parent=record.head.id)):
                errbacks.call_for_body(context, context.app.backend, body, error)


def _final_results(context: AppContext, assembly: Assembly) -> dict[str, bytes | None]:
    """A group's good results may have expired by the time that its bad members are resumed."""
    finals = flat(assembly.finals())
    done = [
        step.id for step in finals if not step.halts and step.state not in ("skipped", "pending")
    ]
    backend = context.app.backend
    with Contained("keep the results of", "run", assembly.run.id):
        try:
            if values := results.successes(backend, done):
                return {records.RESULTS: context.payloads.encode_results(values, backend)}
        except Exception as error:
            if not (isinstance(error, EncodeError) or is_outage(error)):
                raise
    return {}


def _handlers(record: Record, state: object) -> dict[str, str]:
    """The packed signature of each, by its name."""
    found = record.each(records.HANDLER).items()
    return {
        name: one.get("signature", "")
        for name, one in found
        if marks.is_due(one.get("when"), state)
    }


def send_handlers(
    context: AppContext, store: Store, record: Record, job: Job, again: bool = False
) -> None:
    """Two messages for one handler start the same run, so the journal drops the second.

    It cannot in an outage, so a sender that comes ``again`` leaves out those that have arrived.
    """
    points.reach("before handlers")
    left = False
    for name, packed in _handlers(record, job.payload.get("state")).items():
        sender = HandlerSender(context, parent=job.run, seed=(job.run, job.name, name))
        if again and sender.has_arrived(store):
            continue
        try:
            signature = context.payloads.decode_handler(packed)
            with sending_as(sender), compat.as_current(context.app):
                context.app.signature(signature).apply_async((job.payload,))
        except MissingKey as error:
            if not again:
                logger.warning("The on_end handlers of run %s wait. %s", job.run, error)
            left = True
        except Exception as error:
            if is_outage(error):
                return
            logger.exception("Could not send an on_end handler of run %s", job.run)
        points.reach("after a handler")
        with Contained("record a handler of", "run", job.run, but_outages=True):
            sender.record(store)
    if not left:
        jobs.done(context, store, job)
