"""Resumes a run.

The decision is written first, as a job. If whoever does that job dies, a repeated resume or any
worker takes it up. A message that is sent twice on the way runs once.
"""

import time
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import TypedDict, cast

from celery.app.task import Context
from celery.backends.base import Backend
from celery.result import AsyncResult, GroupResult
from kombu.exceptions import OperationalError
from kombu.messaging import Producer

from failwell import points
from failwell.adapters import compat
from failwell.adapters.brokers.republishing import republish
from failwell.adapters.outages import is_outage
from failwell.adapters.results import results_in
from failwell.adapters.results.base import stand_in_id
from failwell.context import AppContext
from failwell.core import canvas, causes, outcome, records
from failwell.core import ticket as tickets
from failwell.core.attempts import Loops
from failwell.core.canvas import join_id
from failwell.core.message import Message
from failwell.core.records import Record, StepState, dump
from failwell.core.redaction.redact import one_line
from failwell.core.report import audit
from failwell.core.report.assemble import Assembly, Final, assemble, flat
from failwell.core.report.run import Step
from failwell.core.report.stall import stalls_in
from failwell.core.ticket import Ticket, digest, fresh
from failwell.engine import addons, finding, finish, jobs, results
from failwell.engine.jobs import Job
from failwell.engine.resume import resending
from failwell.engine.resume.choice import Choice, Options, blobs_of, choose
from failwell.engine.sending import flags_of, now, sending_as
from failwell.engine.stalls import judging
from failwell.engine.step import chords, orphans
from failwell.engine.step.conclusion import conclude, go_on
from failwell.engine.undo import rolling
from failwell.errors import CannotResume, FailwellError
from failwell.store.interface import Change, MemoMoved


class _Payload(TypedDict, total=False):
    """Under the names of format 1."""

    #: The job's own step key.
    token: str
    #: The attempt number that each step is sent with, by its key.
    turns: dict[str, int]
    #: The id and task of each step whose result is to be forgotten.
    forget: list[tuple[str, str]]
    redo: bool
    #: The keys of the steps whose values were given as done.
    by_hand: list[str]
    prepared: bool


def resume(context: AppContext, reference: object, options: Options) -> AsyncResult | GroupResult:
    """Returns a fresh result object for the workflow's final value."""
    record = finding.require(context, reference)
    if jobs.resume_under_way(record):
        if options.arguments:
            raise CannotResume(
                f"Run {record.head.id} cannot be corrected: a resume is under way, with the "
                "arguments that it was given. Correct them if it fails again."
            )
        record = _take_over(context, record)
        return _final_result(context, record, assemble(record))
    if judging.without_workers(context, record):
        record = finding.require(context, record.head.id)
    if stalls_in(record):
        stalled = resending.choose(context, record, options)
        with context.app.producer_or_acquire() as producer:
            _check_broker(producer)
            resending.resend(context, record, stalled, producer)
        return _final_result(context, record, assemble(record))
    choice = choose(context, record, options)
    with context.app.producer_or_acquire() as producer:
        _check_broker(producer)
        job, decided, undo = _decide(context, record, choice)
        if context.journal:
            context.journal.recheck()  # Or a step that is done would close into this host's spool.
        _Resumer(context, decided, job, choice.blobs | choice.given).carry_out(producer, undo)
    return _final_result(context, decided, choice.assembly)


def _check_broker(producer: Producer) -> None:
    connection = producer.connection
    try:
        connection.ensure_connection(max_retries=1, interval_start=0.1)
    except (OperationalError, *connection.connection_errors) as error:
        raise CannotResume(
            f"The broker at {connection.as_uri()} is unreachable ({error}). Nothing was changed: "
            "resume again when it is back."
        ) from error


def _decide(context: AppContext, record: Record, choice: Choice) -> tuple[Job, Record, Change]:
    """Writes the decision. Returns its job, the run as it is now, and what would take it back."""
    run = choice.assembly.run
    count, before = run.resumes + 1, {one: record.step_states[one] for one in choice.step_keys}
    bad = [s for s in choice.assembly.current if s.state != "succeeded" and not choice.redo]
    payload = _Payload(
        token=f"resume{count}",
        turns={step_key: state.attempt_number + 1 for step_key, state in before.items()},
        forget=[(step.id, step.task) for step in bad],
        redo=choice.redo,
        by_hand=[step_key for step_key in before if records.VALUE + step_key in choice.given],
    )
    held = StepState(0, records.HELD, context.temporary_owner())
    job = Job(run.id, "resume", payload["token"], payload, held)
    lifted = record.get(records.RESUMED).get("pardoned") or any(s.state == "cancelled" for s in bad)
    resumed = dump({"count": count, "at": now(), "pardoned": bool(lifted)})
    guesses = {records.GUESSED + digest(step.id) for step in bad} & record.fields.keys()
    history = audit.fields_for(record, **choice.actions)
    change = Change(
        state="running",
        cancelled=False,
        step_states={step_key: StepState(number) for step_key, number in payload["turns"].items()},
        fields={**dict.fromkeys(guesses), records.RESUMED: resumed, **history},
        blobs=dict(choice.given),
        due=context.lease,
        memos=choice.terms.memos,
    )
    change.fields.update(choice.terms.fields)
    undo = Change(
        cancelled=record.cancelled,
        step_states=before,
        fields={name: record.fields.get(name) for name in change.fields | jobs.fields_of(job)},
        blobs={name: choice.blobs.get(name) for name in choice.given},
    )
    change = jobs.scheduled(change, job, jobs.LEASE)
    try:
        updated = context.store.update(run.id, change, record.version)
    except MemoMoved:
        why = "another run has just taken its key"
        raise CannotResume(f"Run {run.id} cannot be resumed: {why}.") from None
    if updated is None:
        why = "somebody else has just resumed it, or rolled it back"
        raise CannotResume(f"Run {run.id} cannot be resumed: {why}.")
    step_states, fields = (
        record.step_states | change.step_states,
        record.fields | choice.terms.fields | {records.RESUMED: resumed},
    )
    return job, replace(record, step_states=step_states, fields=fields, cancelled=False), undo


def _take_over(context: AppContext, record: Record) -> Record:
    """Waits to see whether the resume that is under way is alive, and completes it if not."""
    store, run = context.store, record.head.id
    deadline = time.monotonic() + jobs.LEASE / 1000 + 1
    while time.monotonic() < deadline and (job := jobs.resume_under_way(record)):
        due = any(one[:2] == (run, job.name) for one in store.orphaned(10_000))
        if taken := due and jobs.take(context, job):
            carry_on(context, store.load(run) or record, taken)
            return record
        time.sleep(0.05)
        record = store.load(run) or record
    why = "is being rolled back" if record.is_undoing else "has just been resumed, and is running"
    raise CannotResume(f"Run {run} cannot be resumed: it {why}.")


def carry_on(context: AppContext, record: Record, job: Job) -> None:
    """Does a resume that this process has taken, from as far as its last owner had come."""
    latest = jobs.holding(record, job.name) or job
    if latest.payload.get("undo"):
        if rolling.send_wave(context, context.store, job):
            finish.finish(context, context.store, job.run)
        return
    blobs = blobs_of(context.store, record)
    with context.app.producer_or_acquire() as producer:
        _Resumer(context, record, replace(job, payload=latest.payload), blobs).carry_out(producer)


def _is_refusal(error: BaseException) -> bool:
    """Whether the same call would fail again, whoever took the resume over."""
    ours = isinstance(error, FailwellError)
    return isinstance(error, Exception) and not ours and not is_outage(error)


class _Resumer:
    def __init__(
        self, context: AppContext, record: Record, job: Job, blobs: dict[str, bytes]
    ) -> None:
        self.context, self.store = context, context.store
        self.record, self.job, self.blobs = record, job, blobs
        self.run, self.payload = job.run, cast(_Payload, job.payload)
        self.lease = jobs.Lease(context, job)

    def carry_out(self, producer: Producer, undo: Change | None = None) -> None:
        try:
            with sending_as(None), compat.as_current(self.context.app):
                if not self.payload.get("prepared"):
                    points.reach("before preparing")
                    self._prepare()
                undo = None
                for step_key, attempt_number in self.payload["turns"].items():
                    if self.record.step_states.get(step_key) == StepState(attempt_number):
                        self._renew()
                        self._send(producer, step_key)
                        points.reach("after resending")
        except BaseException as error:
            if undo and _is_refusal(error):
                self.store.update(self.run, undo)
                self._close()
                raise CannotResume(
                    f"Run {self.run} cannot be resumed: the result backend would not clear its "
                    f"failed results ({one_line(repr(error))}). Nothing was sent, and the run "
                    "stays as it ended. Mend the backend, and resume again."
                ) from error
            self.lease.give_up()
            if not is_outage(error):
                raise
            raise FailwellError(
                f"The resume of run {self.run} met a server that is away ({error}). Nothing is "
                "lost: resume again, or a worker completes it when the server is back."
            ) from error
        self._close()

    def _close(self) -> None:
        if jobs.done(self.context, self.store, self.job):
            finish.finish(self.context, self.store, self.run)

    def _renew(self) -> None:
        if not self.lease.renew():
            raise CannotResume(f"The resume of run {self.run} stalled, and another took it over.")

    def _prepare(self) -> None:
        """Takes Celery's own state back to before the failure. Never after a message has gone."""
        if self.payload["redo"]:
            return
        first = next(iter(self.payload["turns"]), None)  # An undo may never have been sent.
        with addons.schema_of(self.context, self._message(first).headers if first else {}):
            self._restore_backend()

    @cached_property
    def _requests(self) -> dict[str, Context]:
        """By id, the request of each step that runs again or follows one that does."""
        found: dict[str, Context] = {}
        for step_key in self.payload["turns"]:
            request = self._message(step_key).request(self.context.accept)
            walk = canvas.following(request["id"], request)
            own = canvas.chord_slot_of(request.get("group"), None, request.get("chord"))
            for part in (walk, *(body for _, body in canvas.chords_around(walk, own))):
                for leaf in part.leaves:
                    if leaf.chord_slot or leaf.id not in found:
                        found[leaf.id] = results.context_for(self.context, leaf)
            found[request["id"]] = Context(request)
        return found

    def _message(self, step_key: str) -> Message:
        return self.context.payloads.decode_message(self.blobs[records.MESSAGE + step_key])

    def _request_of(self, step_id: str) -> Context:
        return self._requests.get(step_id) or results.bare_context(step_id)

    def _restore_backend(self) -> None:
        context, payloads = self.context, self.context.payloads
        joins = [name for name in self.blobs if name.startswith(records.JOIN)]
        by_backend: dict[Backend, list[str]] = defaultdict(list)
        for step_id, task in self.payload["forget"]:
            backend = results.backend_for(context, task)
            by_backend[backend].append(step_id)
            if joins and not results_in(backend).joins_reports:
                by_backend[backend].append(stand_in_id(step_id))
        given_up = {
            self.record.attempt(step_key, number - 1).id
            for step_key, number in self.payload["turns"].items()
            if self.record.is_fenced(f"{step_key}:{number - 1}")
        }
        for backend, ids in by_backend.items():
            batch = results_in(backend).batch_size
            for start in range(0, len(ids), batch):
                self._renew()
                results.forget_failures(
                    backend, ids[start : start + batch], self._request_of, given_up
                )
        if (adapter := results_in(context.app.backend)).joins_reports:
            for group in {one.group for one in self._requests.values() if one.chord}:
                if records.JOIN + digest(group) not in joins:
                    adapter.withdraw_failures(group)
        for name in joins:
            join = payloads.decode_join(self.blobs[name], context.app.backend)
            chords.restore(context, join, self._renew)
        if saved := self.blobs.get(records.RESULTS):
            values = payloads.decode_results(saved, context.app.backend)
            results.restore(context.app.backend, values, self._renew)
        prepared = replace(self.job, payload=self.payload | {"prepared": True, "forget": []})
        self.store.update(
            self.run, Change(fields=jobs.fields_of(prepared), blobs=dict.fromkeys(joins))
        )

    def _send(self, producer: Producer, step_key: str) -> None:
        saved, value = (
            self.blobs.get(kind + step_key) for kind in (records.MESSAGE, records.VALUE)
        )
        if value and not self.payload["redo"]:
            given = self.context.payloads.decode_value(value)
            attempt = orphans.revive(self.context, self.record, step_key, saved, claimed=False)
            # As a job, in case this process dies with it.
            attempt.note(deferred="value", notes=["A resume went on from its value."])
            if step_key not in self.payload.get("by_hand", ()):
                attempt.note(loops=self._loops_before(step_key))
            if attempt.claim():
                attempt.note(deferred="")
                attempt.hold_as(attempt.owner, outside=False)
                go_on(attempt, given)
            return
        try:
            context, ticket = self.context, self._ticket(step_key)
            message = context.payloads.decode_message(saved or b"")
            republish(context.app, producer, message, ticket, context.namespace)
        except Exception as error:
            if not _is_refusal(error):
                raise
            # Left queued, it would be waited for and sent again without end.
            attempt = orphans.revive(self.context, self.record, step_key, saved, claimed=False)
            if attempt.claim():
                attempt.hold_as(attempt.owner, outside=False)
                ending = outcome.failed(error, causes.format_traceback(error))
                conclude(attempt, replace(ending, allowable=False))

    def _loops_before(self, step_key: str) -> Loops | None:
        """Of the attempt that gave a step's kept value. Their failed items have still failed."""
        number = self.payload["turns"][step_key] - 1
        overrun = cast(Loops, self.record.get(f"{records.PROGRESS}{step_key}:{number}"))
        return overrun or self.record.attempt(step_key, number).loops

    def _ticket(self, step_key: str) -> Ticket:
        resumed, number = self.record.get(records.RESUMED), self.payload["turns"][step_key]
        before = self.record.attempt(step_key, number - 1)
        flags = flags_of(before) + tickets.REDO * self.payload["redo"] + self.record.flags
        flags += tickets.REVOKE_LIFTED * bool(resumed.get("pardoned"))
        ticket = Ticket(self.run, step_key, number, fresh(4), flags=flags)
        return ticket._replace(
            resumed=resumed["at"], skip=before.skip, join=before.join, position=before.position
        )


def _final_result(
    context: AppContext, record: Record, assembly: Assembly
) -> AsyncResult | GroupResult:
    app = context.app
    final = assembly.finals(links_count=app.conf.task_protocol == 1)

    def group_of(step: Step) -> str | None:
        group = record.latest(assembly.step_keys.get(step.id, "")).group
        # Celery also gives a chord's body the id of its header.
        return group if group and join_id(group) not in assembly.graph.tasks else None

    def build(part: Final) -> AsyncResult | GroupResult:
        if not isinstance(part, list):
            return app.AsyncResult(part.id, backend=results.backend_for(context, part.task))
        group = next(filter(None, map(group_of, flat(part))), None) or tickets.run_id()
        return GroupResult(group, [build(member) for member in part], app=app)

    if final is None:
        return app.AsyncResult(record.head.id)
    return build([final] if not isinstance(final, list) and group_of(final) else final)
