"""Resumes a run.

The decision is written first, under a token of its own. Whoever holds that token carries it out;
if the holder dies, a repeated resume or any worker's reaper takes over. A message that is sent
twice on the way runs once.
"""

import time
from collections import defaultdict
from functools import cached_property
from typing import Any

from celery.app.task import Context
from celery.result import GroupResult
from kombu.exceptions import OperationalError

from failwell import points
from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core import canvas, causes, records
from failwell.core import outcome as endings
from failwell.core import ticket as tickets
from failwell.core.canvas import join_id
from failwell.core.message import Message, unpack_value
from failwell.core.records import Record, StepState, dump
from failwell.core.redaction.redact import one_line
from failwell.core.report.assemble import Assembly, Final, assemble, flat
from failwell.core.ticket import Ticket, digest, fresh
from failwell.engine import addons, finding, finish, results, resume_plan
from failwell.engine.republishing import republish
from failwell.engine.resume_plan import Options, Plan
from failwell.engine.sending import flags_of, now, sending_as
from failwell.engine.step import chords, settle
from failwell.engine.step.attempt import Attempt
from failwell.errors import CannotResume, FailwellError
from failwell.maintenance import rescuer
from failwell.store.interface import Change, Close, Store

#: In milliseconds. A resume that is silent for longer is taken over.
LEASE = 4000
JOB = "resuming"


def resume(context: AppContext, reference: Any, options: Options) -> Any:
    """Returns a fresh result object for the workflow's final value."""
    record = finding.require(context, reference)
    if job := job_under_way(record):
        record = _take_over(context, record, job)
        return _final_result(context, record, assemble(record))
    plan = resume_plan.plan(context, record, options)
    with context.app.producer_or_acquire() as producer:
        _check_broker(producer)
        job, undo = _decide(context, record, plan)
        _Job(context, context.store, record, job, plan.blobs | plan.given).carry_out(producer, undo)
    return _final_result(context, record, plan.assembly)


def _check_broker(producer: Any) -> None:
    connection = producer.connection
    try:
        connection.ensure_connection(max_retries=1, interval_start=0.1)
    except (OperationalError, *connection.connection_errors) as error:
        raise CannotResume(
            f"The broker at {connection.as_uri()} is unreachable ({error}). Nothing was changed: "
            "resume again when it is back."
        ) from error


def _decide(context: AppContext, record: Record, plan: Plan) -> tuple[dict[str, Any], Change]:
    """Writes the decision. Returns it, and the change that would take it back."""
    run = plan.assembly.run
    count = run.resumes + 1
    name, owner = f"resume{count}", context.temporary_owner()
    bad = [step for step in run.steps if step.state != "succeeded" and not plan.redo]
    job: dict[str, Any] = {
        "token": name,
        "turns": {
            step_key: record.step_states[step_key].attempt_number + 1 for step_key in plan.step_keys
        },
        "forget": [(step.id, step.task) for step in bad],
        "redo": plan.redo,
    }
    revoke_lifted = record.get("resumed").get("pardoned") or any(
        s.state == "cancelled" for s in bad
    )
    row = {"id": run.id, "task": "failwell.resume", "resumer": True, "state": "running"}
    change = Change(state="running", cancelled=False, due=context.lease, lease=LEASE)
    change.step_states = {
        step_key: StepState(attempt_number) for step_key, attempt_number in job["turns"].items()
    }
    change.step_states[name] = StepState(0, records.HELD, owner)
    change.blobs = dict(plan.given)
    fields = {
        JOB: dump(job),
        "resumed": dump({"count": count, "at": now(), "pardoned": bool(revoke_lifted)}),
        records.attempt_field(name, 0): dump(row),
    }
    guesses = {records.GUESSED + digest(step.id) for step in bad} & record.fields.keys()
    change.fields = {**dict.fromkeys(guesses), **fields}
    undo = Change(cancelled=record.cancelled)
    undo.step_states = {step_key: record.step_states[step_key] for step_key in plan.step_keys}
    undo.fields = {name: record.fields.get(name) for name in (JOB, "resumed", *guesses)}
    undo.blobs = {name: plan.blobs.get(name) for name in plan.given}
    if context.store.update(run.id, change, record.version) is None:
        raise CannotResume(f"Run {run.id} cannot be resumed: somebody else has just resumed it.")
    record.step_states |= change.step_states
    record.fields |= fields
    record.cancelled = False
    return job, undo


def job_under_way(record: Record) -> dict[str, Any] | None:
    job = record.get(JOB)
    step_state = record.step_states.get(str(job.get("token")))
    return job if step_state and step_state.open else None


def _take_over(context: AppContext, record: Record, job: dict[str, Any]) -> Record:
    """Waits to see whether the resume that is under way is alive, and completes it if not."""
    store, run = context.store, record.head.id
    deadline = time.monotonic() + LEASE / 1000 + 1
    while time.monotonic() < deadline and job_under_way(record):
        orphaned = any(one[:2] == (run, job["token"]) for one in store.orphaned(10_000))
        if orphaned and complete(context, store, record):
            return record
        time.sleep(0.05)
        record = store.load(run) or record
    raise CannotResume(f"Run {run} cannot be resumed: it has just been resumed, and is running.")


def complete(context: AppContext, store: Store, record: Record) -> bool:
    """Carries out a resume whose holder is gone. False if somebody else got there first."""
    job, run, owner = record.get(JOB), record.head.id, context.temporary_owner()
    name = job["token"]
    if not store.begin_ending(run, name, 0, owner, LEASE, record.step_states[name].owner).granted:
        return False
    latest = store.load(run) or record
    blobs = resume_plan.blobs_of(store, latest)
    with context.app.producer_or_acquire() as producer:
        _Job(context, store, latest, latest.get(JOB), blobs).carry_out(producer)
    return True


def _is_refusal(error: BaseException) -> bool:
    """Whether the same call would fail again, whoever took the resume over."""
    ours = isinstance(error, FailwellError)
    return isinstance(error, Exception) and not ours and not endings.is_outage(error)


class _Job:
    def __init__(
        self,
        context: AppContext,
        store: Store,
        record: Record,
        job: dict[str, Any],
        blobs: dict[str, bytes],
    ) -> None:
        self.context, self.store, self.record, self.job, self.blobs = (
            context,
            store,
            record,
            job,
            blobs,
        )
        self.run, self.step_key = record.head.id, job["token"]
        self.owner = record.step_states[self.step_key].owner
        self.renewed = time.monotonic()

    def carry_out(self, producer: Any, undo: Change | None = None) -> None:
        try:
            with sending_as(None), compat.as_current(self.context.app):
                if not self.job.get("prepared"):
                    points.reach("before preparing")
                    self._prepare()
                undo = None
                for step_key, attempt_number in self.job["turns"].items():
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
            self._let_go()
            if not endings.is_outage(error):
                raise
            raise FailwellError(
                f"The resume of run {self.run} met a server that is away ({error}). Nothing is "
                "lost: resume again, or a worker completes it when the server is back."
            ) from error
        self._close()

    def _close(self) -> None:
        row = dump(self.record.row(self.step_key) | {"state": "succeeded"})
        if self.store.close(
            Close(self.run, self.step_key, 0, self.owner, row, lease=self.context.lease)
        ):
            finish.finish(self.context, self.store, self.run)

    def _renew(self) -> None:
        if (time.monotonic() - self.renewed) * 1000 < LEASE / 4:
            return
        self.renewed = time.monotonic()
        if not self.store.begin_ending(self.run, self.step_key, 0, self.owner, LEASE).granted:
            raise CannotResume(f"The resume of run {self.run} stalled, and another took it over.")

    def _let_go(self) -> None:
        if journal := self.context.journal:
            journal.ask(
                lambda store: store.begin_ending(self.run, self.step_key, 0, self.owner, 0),
                probe=True,
            )

    def _prepare(self) -> None:
        """Takes Celery's own state back to before the failure. Never after a message has gone."""
        if self.job["redo"]:
            return
        first = Message.unpack(self.blobs[records.MESSAGE + next(iter(self.job["turns"]))])
        with addons.schema_of(self.context, first.headers):
            self._restore_backend()

    @cached_property
    def _requests(self) -> dict[str, Any]:
        """By id, the request of each step that runs again or follows one that does."""
        found: dict[str, Any] = {}
        for step_key in self.job["turns"]:
            request = Message.unpack(self.blobs[records.MESSAGE + step_key]).request(
                self.context.accept
            )
            walk = canvas.following(request["id"], request)
            own = canvas.chord_slot_of(request.get("group"), None, request.get("chord"))
            for part in (walk, *(body for _, body in canvas.chords_around(walk, own))):
                for leaf in part.leaves:
                    if leaf.id not in found:
                        found[leaf.id] = results.context_for(self.context, leaf)
            found[request["id"]] = Context(request)
        return found

    def _request_of(self, step_id: str) -> Any:
        return self._requests.get(step_id) or results.bare_context(step_id)

    def _restore_backend(self) -> None:
        context, accept = (
            self.context,
            self.context.accept | {self.context.app.backend.content_type},
        )
        joins = [name for name in self.blobs if name.startswith(records.JOIN)]
        by_backend: dict[Any, list[str]] = defaultdict(list)
        for step_id, task in self.job["forget"]:
            backend = results.backend_for(context, task)
            by_backend[backend].append(step_id)
            if joins and not compat.is_redis(backend):
                by_backend[backend].append(results.stand_in_id(step_id))
        for backend, ids in by_backend.items():
            batch = 1000 if compat.is_redis(backend) else 5
            for start in range(0, len(ids), batch):
                self._renew()
                results.forget_failures(backend, ids[start : start + batch], self._request_of)
        for name in joins:
            chords.restore(context, unpack_value(self.blobs[name], accept), self._renew)
        if saved := self.blobs.get(records.RESULTS):
            results.restore(context.app.backend, unpack_value(saved, accept), self._renew)
        prepared = dump(self.job | {"prepared": True, "forget": []})
        self.store.update(self.run, Change(fields={JOB: prepared}, blobs=dict.fromkeys(joins)))

    def _send(self, producer: Any, step_key: str) -> None:
        saved, value = (
            self.blobs[records.MESSAGE + step_key],
            self.blobs.get(records.VALUE + step_key),
        )
        if value and not self.job["redo"]:
            self._go_on_from(step_key, saved, unpack_value(value, self.context.accept))
            return
        resumed, attempt_number = self.record.get("resumed"), self.job["turns"][step_key]
        before = self.record.get(records.attempt_field(step_key, attempt_number - 1))
        flags = tickets.REDO if self.job["redo"] else ""
        flags += tickets.REVOKE_LIFTED if resumed.get("pardoned") else ""
        flags += flags_of(before)
        ticket = Ticket(
            self.run, step_key, attempt_number, fresh(4), flags=flags, resumed=resumed["at"]
        )
        ticket = ticket._replace(position=before.get("n", 0))
        try:
            republish(self.context, producer, Message.unpack(saved), ticket)
        except Exception as error:
            if not _is_refusal(error):
                raise
            # Left queued, it would be waited for and sent again without end.
            attempt = self._revive(step_key, saved)
            if attempt.claim():
                attempt.committed, attempt.scopes = True, []
                settle.settle(attempt, endings.failed(error, causes.format_traceback(error)))

    def _revive(self, step_key: str, saved: bytes) -> Attempt:
        attempt = rescuer.revive(self.context, self.record, step_key, saved)
        attempt.owner, attempt.verdict = self.context.temporary_owner(), None
        return attempt

    def _go_on_from(self, step_key: str, saved: bytes, value: Any) -> None:
        attempt = self._revive(step_key, saved)
        attempt.row |= {"unsettled": "value", "notes": ["A resume went on from its value."]}
        if attempt.claim():
            del attempt.row["unsettled"]
            attempt.committed = True
            rescuer.go_on(attempt, value)


def _final_result(context: AppContext, record: Record, assembly: Assembly) -> Any:
    app = context.app
    final = assembly.finals(links_count=app.conf.task_protocol == 1)

    def group_of(step: Any) -> str | None:
        step_key = assembly.step_keys.get(step.id, "")
        group = record.row(step_key).get("group") if step_key in record.step_states else None
        # Celery also gives a chord's body the id of its header.
        return group if group and join_id(group) not in assembly.graph.tasks else None

    def build(part: Final) -> Any:
        if not isinstance(part, list):
            return app.AsyncResult(part.id, backend=results.backend_for(context, part.task))
        group = next(filter(None, map(group_of, flat(part))), None) or tickets.run_id()
        return GroupResult(group, [build(member) for member in part], app=app)

    if final is None:
        return app.AsyncResult(record.head.id)
    return build([final] if not isinstance(final, list) and group_of(final) else final)
