"""Sends a run's undos. Each wave is a job, written before any of its messages goes.

It is a resume's job with no step to resume, so any worker takes it up. An undo that is sent twice
on the way has the same step key both times, and runs once.
"""

from dataclasses import replace

from celery import states

from failwell import points
from failwell.adapters import compat
from failwell.adapters.outages import is_outage
from failwell.context import AppContext, logger
from failwell.core import causes, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.payloads import MissingKey
from failwell.core.records import Record, StepState
from failwell.core.redaction.redact import Redactor, one_line
from failwell.core.report.assemble import Assembly, assemble
from failwell.core.report.run import Step
from failwell.core.ticket import Ticket, digest, fresh
from failwell.core.undo import waves
from failwell.engine import jobs, results
from failwell.engine.containment import Contained
from failwell.engine.jobs import Job
from failwell.engine.sending import Children, Outgoing, Sender, sending_as
from failwell.errors import FailwellError, JournalUnavailable
from failwell.store.interface import Change, Close, Store


class Postponed(FailwellError):
    """The wave is left to the next process that takes its job."""


def open_wave(context: AppContext, store: Store, record: Record, change: Change) -> Job | None:
    """``None`` if the run has changed since it was read."""
    name = f"undo{record.version}"
    # An older worker that takes it over finds nothing to send.
    payload = {"token": name, "turns": {}, "redo": False, "prepared": True, "undo": True}
    held = StepState(0, records.HELD, context.temporary_owner())
    job = Job(record.head.id, "resume", name, payload, held)
    change = jobs.scheduled(replace(change, due=context.lease), job, jobs.LEASE)
    return job if store.update(job.run, change, record.version) else None


def send_wave(context: AppContext, store: Store, job: Job) -> bool:
    """True if the caller must now finish the run."""
    assert job.state is not None
    lease, sender = jobs.Lease(context, job), _Sender(context, job)
    try:
        points.reach("before undoing")
        if (record := store.load(job.run)) is None:
            return False
        for step in waves.due(record, assemble(record)):
            if not lease.renew():
                return False
            _send(context, store, sender, step)
            points.reach("after an undo")
    except BaseException as error:
        lease.give_up()
        if isinstance(error, MissingKey) or is_outage(error):
            raise Postponed(
                f"Run {job.run} is being rolled back, but this process cannot send its undos "
                f"({one_line(error)}). Nothing is lost: a worker sends them when it can."
            ) from error
        raise
    done, sent = changed(record.latest(job.name), state="succeeded").dump(), sender.children
    close = Close(job.run, job.name, 0, job.state.owner, done, lease=context.lease)
    return store.close(replace(close, children=sent.records, blobs=sent.messages, ids=sent.ids))


class _Sender(Sender):
    def __init__(self, context: AppContext, job: Job) -> None:
        super().__init__(context, parent=job.run)
        self.children = Children(context, Ticket(job.run, job.name))
        self.undo = ""

    @property
    def step_key(self) -> str:
        return waves.step_key(self.undo)

    def ticket_for(self, message: Outgoing) -> Ticket:
        if message.id != self.undo:
            return self.new_run()
        position = len(self.children.records)
        return Ticket(self.parent, self.step_key, 0, fresh(4), "", tickets.PLAN, position=position)

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        if message.id == self.undo:
            self.children.add(ticket, message)


def _send(context: AppContext, store: Store, sender: _Sender, step: Step) -> None:
    run, name, sender.undo = sender.parent, records.UNDO_CALL + step.id, step.id
    record = AttemptRecord(id=step.id, task=step.task, state="queued")
    saved, redactor = store.blobs(run, [name]).get(name), Redactor(context.settings.redact)
    try:
        if saved is None:
            raise FailwellError(
                "The journal has dropped this undo's arguments to stay small. Undo the rest by "
                "hand, and dismiss the run."
            )
        signature, args = context.payloads.decode_call(saved)
        redactor.learn([args, signature])
        with sending_as(sender), compat.as_current(context.app):
            context.app.signature(signature).apply_async(args, task_id=step.id, add_to_parent=False)
    except Exception as error:
        if isinstance(error, MissingKey | JournalUnavailable) or is_outage(error):
            raise
        if sender.step_key not in sender.children.records:
            # With no step key, so that a resume has only to take this away.
            described = causes.describe(error, "", redactor, causes.format_traceback(error))
            failed = changed(record, state="failed", error=described, notes=["It was not sent."])
            store.update(run, Change(fields={records.GUESSED + digest(step.id): failed.dump()}))
            logger.error(
                "Undo %s[%s] was not sent: %s", *map(one_line, (step.task, step.id, described))
            )
            return
    # Even if no worker will close it, it must not count as unsent.
    sender.children.records.setdefault(sender.step_key, record.dump())


def fail_unsent(context: AppContext, assembly: Assembly) -> None:
    """A resume gives out the last undo's result, and nobody must wait for that in vain."""
    error = FailwellError(f"The roll-back of run {assembly.run.id} has not come this far.")
    with Contained("store the results of", "run", assembly.run.id):
        for step in assembly.current:
            if not step.attempts and step.state in ("skipped", "failed"):
                results.store_by_id(context, step.id, step.task, states.FAILURE, error)
