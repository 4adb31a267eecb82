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

from failwell import compat, points
from failwell.actions import (
    addons,
    chords,
    endings,
    finish,
    reap,
    report,
    results,
    resume_plan,
    settle,
)
from failwell.actions.attempt import Attempt
from failwell.actions.republishing import republish
from failwell.actions.resume_plan import Options, Plan
from failwell.actions.sending import flags_of, now, sending_as
from failwell.actions.site import Site
from failwell.errors import CannotResume, FailwellError
from failwell.journal.store import Change, Close, Store
from failwell.model import canvas, causes, records
from failwell.model import ticket as tickets
from failwell.model.assemble import Assembly, Final, assemble, flat
from failwell.model.canvas import join_id
from failwell.model.message import Message, unpack_value
from failwell.model.records import Record, Token, dump
from failwell.model.redact import one_line
from failwell.model.ticket import Ticket, digest, fresh

#: In milliseconds. A resume that is silent for longer is taken over.
LEASE = 4000
JOB = "resuming"


def resume(site: Site, reference: Any, options: Options) -> Any:
    """Returns a fresh result object for the workflow's final value."""
    record = report.require(site, reference)
    if job := job_under_way(record):
        record = _take_over(site, record, job)
        return _final_result(site, record, assemble(record))
    plan = resume_plan.plan(site, record, options)
    with site.app.producer_or_acquire() as producer:
        _check_broker(producer)
        job, undo = _decide(site, record, plan)
        _Job(site, site.store, record, job, plan.blobs | plan.given).carry_out(producer, undo)
    return _final_result(site, record, plan.assembly)


def _check_broker(producer: Any) -> None:
    connection = producer.connection
    try:
        connection.ensure_connection(max_retries=1, interval_start=0.1)
    except (OperationalError, *connection.connection_errors) as error:
        raise CannotResume(
            f"The broker at {connection.as_uri()} is unreachable ({error}). Nothing was changed: "
            "resume again when it is back."
        ) from error


def _decide(site: Site, record: Record, plan: Plan) -> tuple[dict[str, Any], Change]:
    """Writes the decision. Returns it, and the change that would take it back."""
    run = plan.assembly.run
    count = run.resumes + 1
    name, holder = f"resume{count}", site.passing_holder()
    bad = [step for step in run.steps if step.state != "succeeded" and not plan.redo]
    job: dict[str, Any] = {
        "token": name,
        "turns": {token: record.tokens[token].turn + 1 for token in plan.tokens},
        "forget": [(step.id, step.task) for step in bad],
        "redo": plan.redo,
    }
    pardoned = record.get("resumed").get("pardoned") or any(s.state == "cancelled" for s in bad)
    row = {"id": run.id, "task": "failwell.resume", "resumer": True, "state": "running"}
    change = Change(state="running", cancelled=False, due=site.lease, lease=LEASE)
    change.tokens = {token: Token(turn) for token, turn in job["turns"].items()}
    change.tokens[name] = Token(0, records.HELD, holder)
    change.blobs = dict(plan.given)
    fields = {
        JOB: dump(job),
        "resumed": dump({"count": count, "at": now(), "pardoned": bool(pardoned)}),
        records.row_name(name, 0): dump(row),
    }
    guesses = {records.GUESSED + digest(step.id) for step in bad} & record.fields.keys()
    change.fields = {**dict.fromkeys(guesses), **fields}
    undo = Change(cancelled=record.cancelled)
    undo.tokens = {token: record.tokens[token] for token in plan.tokens}
    undo.fields = {name: record.fields.get(name) for name in (JOB, "resumed", *guesses)}
    undo.blobs = {name: plan.blobs.get(name) for name in plan.given}
    if site.store.update(run.id, change, record.version) is None:
        raise CannotResume(f"Run {run.id} cannot be resumed: somebody else has just resumed it.")
    record.tokens |= change.tokens
    record.fields |= fields
    record.cancelled = False
    return job, undo


def job_under_way(record: Record) -> dict[str, Any] | None:
    job = record.get(JOB)
    token = record.tokens.get(str(job.get("token")))
    return job if token and token.open else None


def _take_over(site: Site, record: Record, job: dict[str, Any]) -> Record:
    """Waits to see whether the resume that is under way is alive, and completes it if not."""
    store, run = site.store, record.head.id
    deadline = time.monotonic() + LEASE / 1000 + 1
    while time.monotonic() < deadline and job_under_way(record):
        stranded = any(one[:2] == (run, job["token"]) for one in store.stranded(10_000))
        if stranded and complete(site, store, record):
            return record
        time.sleep(0.05)
        record = store.load(run) or record
    raise CannotResume(f"Run {run} cannot be resumed: it has just been resumed, and is running.")


def complete(site: Site, store: Store, record: Record) -> bool:
    """Carries out a resume whose holder is gone. False if somebody else got there first."""
    job, run, holder = record.get(JOB), record.head.id, site.passing_holder()
    name = job["token"]
    if not store.seize(run, name, 0, holder, LEASE, record.tokens[name].holder).granted:
        return False
    latest = store.load(run) or record
    blobs = resume_plan.blobs_of(store, latest)
    with site.app.producer_or_acquire() as producer:
        _Job(site, store, latest, latest.get(JOB), blobs).carry_out(producer)
    return True


def _is_refusal(error: BaseException) -> bool:
    """Whether the same call would fail again, whoever took the resume over."""
    ours = isinstance(error, FailwellError)
    return isinstance(error, Exception) and not ours and not endings.is_outage(error)


class _Job:
    def __init__(
        self, site: Site, store: Store, record: Record, job: dict[str, Any], blobs: dict[str, bytes]
    ) -> None:
        self.site, self.store, self.record, self.job, self.blobs = site, store, record, job, blobs
        self.run, self.token = record.head.id, job["token"]
        self.holder = record.tokens[self.token].holder
        self.renewed = time.monotonic()

    def carry_out(self, producer: Any, undo: Change | None = None) -> None:
        try:
            with sending_as(None), compat.as_current(self.site.app):
                if not self.job.get("prepared"):
                    points.reach("before preparing")
                    self._prepare()
                undo = None
                for token, turn in self.job["turns"].items():
                    if self.record.tokens.get(token) == Token(turn):
                        self._renew()
                        self._send(producer, token)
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
        row = dump(self.record.row(self.token) | {"state": "succeeded"})
        if self.store.close(
            Close(self.run, self.token, 0, self.holder, row, lease=self.site.lease)
        ):
            finish.finish(self.site, self.store, self.run)

    def _renew(self) -> None:
        if (time.monotonic() - self.renewed) * 1000 < LEASE / 4:
            return
        self.renewed = time.monotonic()
        if not self.store.seize(self.run, self.token, 0, self.holder, LEASE).granted:
            raise CannotResume(f"The resume of run {self.run} stalled, and another took it over.")

    def _let_go(self) -> None:
        if journal := self.site.journal:
            journal.ask(
                lambda store: store.seize(self.run, self.token, 0, self.holder, 0), probe=True
            )

    def _prepare(self) -> None:
        """Takes Celery's own state back to before the failure. Never after a message has gone."""
        if self.job["redo"]:
            return
        first = Message.unpack(self.blobs[records.MESSAGE + next(iter(self.job["turns"]))])
        with addons.schema_of(self.site, first.headers):
            self._restore_backend()

    @cached_property
    def _requests(self) -> dict[str, Any]:
        """By id, the request of each step that runs again or follows one that does."""
        found: dict[str, Any] = {}
        for token in self.job["turns"]:
            request = Message.unpack(self.blobs[records.MESSAGE + token]).request(self.site.accept)
            walk = canvas.following(request["id"], request)
            own = canvas.seat_of(request.get("group"), None, request.get("chord"))
            for part in (walk, *(body for _, body in canvas.chords_around(walk, own))):
                for leaf in part.leaves:
                    if leaf.id not in found:
                        found[leaf.id] = results.context_for(self.site, leaf)
            found[request["id"]] = Context(request)
        return found

    def _request_of(self, step_id: str) -> Any:
        return self._requests.get(step_id) or results.bare_context(step_id)

    def _restore_backend(self) -> None:
        site, accept = self.site, self.site.accept | {self.site.app.backend.content_type}
        joins = [name for name in self.blobs if name.startswith(records.JOIN)]
        by_backend: dict[Any, list[str]] = defaultdict(list)
        for step_id, task in self.job["forget"]:
            backend = results.backend_for(site, task)
            by_backend[backend].append(step_id)
            if joins and not compat.is_redis(backend):
                by_backend[backend].append(results.stand_in_id(step_id))
        for backend, ids in by_backend.items():
            batch = 1000 if compat.is_redis(backend) else 5
            for start in range(0, len(ids), batch):
                self._renew()
                results.forget_failures(backend, ids[start : start + batch], self._request_of)
        for name in joins:
            chords.restore(site, unpack_value(self.blobs[name], accept), self._renew)
        if saved := self.blobs.get(records.RESULTS):
            results.restore(site.app.backend, unpack_value(saved, accept), self._renew)
        prepared = dump(self.job | {"prepared": True, "forget": []})
        self.store.update(self.run, Change(fields={JOB: prepared}, blobs=dict.fromkeys(joins)))

    def _send(self, producer: Any, token: str) -> None:
        saved, value = self.blobs[records.MESSAGE + token], self.blobs.get(records.VALUE + token)
        if value and not self.job["redo"]:
            self._go_on_from(token, saved, unpack_value(value, self.site.accept))
            return
        resumed, turn = self.record.get("resumed"), self.job["turns"][token]
        before = self.record.get(records.row_name(token, turn - 1))
        flags = tickets.REDO if self.job["redo"] else ""
        flags += tickets.PARDONED if resumed.get("pardoned") else ""
        flags += flags_of(before)
        ticket = Ticket(self.run, token, turn, fresh(4), flags=flags, resumed=resumed["at"])
        ticket = ticket._replace(position=before.get("n", 0))
        try:
            republish(self.site, producer, Message.unpack(saved), ticket)
        except Exception as error:
            if not _is_refusal(error):
                raise
            # Left queued, it would be waited for and sent again without end.
            attempt = self._revive(token, saved)
            if attempt.claim():
                attempt.committed, attempt.scopes = True, []
                settle.settle(attempt, endings.failed(error, causes.format_traceback(error)))

    def _revive(self, token: str, saved: bytes) -> Attempt:
        attempt = reap.revive(self.site, self.record, token, saved)
        attempt.holder, attempt.verdict = self.site.passing_holder(), None
        return attempt

    def _go_on_from(self, token: str, saved: bytes, value: Any) -> None:
        attempt = self._revive(token, saved)
        attempt.row |= {"unsettled": "value", "notes": ["A resume went on from its value."]}
        if attempt.claim():
            del attempt.row["unsettled"]
            attempt.committed = True
            reap.go_on(attempt, value)


def _final_result(site: Site, record: Record, assembly: Assembly) -> Any:
    app = site.app
    final = assembly.finals(links_count=app.conf.task_protocol == 1)

    def group_of(step: Any) -> str | None:
        token = assembly.tokens.get(step.id, "")
        group = record.row(token).get("group") if token in record.tokens else None
        # Celery also gives a chord's body the id of its header.
        return group if group and join_id(group) not in assembly.graph.tasks else None

    def build(part: Final) -> Any:
        if not isinstance(part, list):
            return app.AsyncResult(part.id, backend=results.backend_for(site, part.task))
        group = next(filter(None, map(group_of, flat(part))), None) or tickets.run_id()
        return GroupResult(group, [build(member) for member in part], app=app)

    if final is None:
        return app.AsyncResult(record.head.id)
    return build([final] if not isinstance(final, list) and group_of(final) else final)
