"""Resumes a run.

The decision is written first, under a token of its own. Whoever holds that token carries it out;
if the holder dies, a repeated resume or any worker's reaper takes over. A message that is sent
twice on the way runs once.
"""

import time
from collections import defaultdict
from typing import Any

from celery.result import GroupResult
from kombu.exceptions import OperationalError

from failwell import compat, points
from failwell.actions import chords, endings, finish, reap, report, results, resume_plan
from failwell.actions.resume_plan import Options, Plan
from failwell.actions.sending import now, sending_as
from failwell.actions.site import Site
from failwell.errors import CannotResume, FailwellError
from failwell.journal.store import Change, Close, Store
from failwell.model import records
from failwell.model import ticket as tickets
from failwell.model.assemble import Assembly, Final, assemble, flat
from failwell.model.canvas import join_id
from failwell.model.message import Message, moment, unpack_value
from failwell.model.records import Record, Token, dump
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
        job = _decide(site, record, plan)
        _Job(site, site.store, record, job, plan.blobs | plan.given).carry_out(producer)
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


def _decide(site: Site, record: Record, plan: Plan) -> dict[str, Any]:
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
    if site.store.update(run.id, change, record.version) is None:
        raise CannotResume(f"Run {run.id} cannot be resumed: somebody else has just resumed it.")
    record.tokens |= change.tokens
    record.fields |= fields
    record.cancelled = False
    return job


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


class _Job:
    def __init__(
        self, site: Site, store: Store, record: Record, job: dict[str, Any], blobs: dict[str, bytes]
    ) -> None:
        self.site, self.store, self.record, self.job, self.blobs = site, store, record, job, blobs
        self.run, self.token = record.head.id, job["token"]
        self.holder = record.tokens[self.token].holder
        self.renewed = time.monotonic()

    def carry_out(self, producer: Any) -> None:
        try:
            with sending_as(None), compat.as_current(self.site.app):
                if not self.job.get("prepared"):
                    points.reach("before preparing")
                    self._prepare()
                for token, turn in self.job["turns"].items():
                    if self.record.tokens.get(token) == Token(turn):
                        self._renew()
                        self._send(producer, token)
                        points.reach("after resending")
        except BaseException as error:
            self._let_go()
            if not endings.is_outage(error):
                raise
            raise FailwellError(
                f"The resume of run {self.run} met a server that is away ({error}). Nothing is "
                "lost: resume again, or a worker completes it when the server is back."
            ) from error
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
            journal.ask(lambda store: store.seize(self.run, self.token, 0, self.holder, 0))

    def _prepare(self) -> None:
        """Takes Celery's own state back to before the failure. Never after a message has gone."""
        if self.job["redo"]:
            return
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
                results.forget_failures(backend, ids[start : start + batch])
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
        flags += tickets.OWN_REPR if before.get("own_repr") else ""
        flags += tickets.LINKED if before.get("linked") else ""
        ticket = Ticket(self.run, token, turn, fresh(4), flags=flags, resumed=resumed["at"])
        republish(
            self.site, producer, Message.unpack(saved), ticket._replace(position=before.get("n", 0))
        )

    def _go_on_from(self, token: str, saved: bytes, value: Any) -> None:
        attempt = reap.revive(self.site, self.record, token, saved)
        attempt.holder, attempt.verdict = self.site.passing_holder(), None
        attempt.row |= {"unsettled": "value", "notes": ["A resume went on from its value."]}
        if attempt.claim():
            del attempt.row["unsettled"]
            attempt.committed = True
            reap.go_on(attempt, value)


def republish(site: Site, producer: Any, message: Message, ticket: Ticket) -> None:
    """Sends a saved message again, byte for byte, to where it first went."""
    app = site.app
    headers: dict[str, Any] = message.headers | {"retries": 0}
    expiration = None
    for name in ("eta", "expires"):
        ahead = (moment(headers.get(name)) or 0) - time.time()
        if ahead <= 0:
            headers[name] = None
        elif name == "expires":
            expiration = ahead
    headers[tickets.HEADER] = ticket.header(site.namespace, headers["id"])
    queues = app.amqp.queues
    known = not message.exchange and (message.routing_key in queues or queues.create_missing)
    producer.publish(
        message.body,
        exchange=message.exchange,
        routing_key=message.routing_key,
        declare=[queues[message.routing_key]] if known and message.routing_key else None,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        headers=headers,
        expiration=expiration,
        retry=app.conf.task_publish_retry,
        retry_policy=dict(app.conf.task_publish_retry_policy),
        **message.properties,
    )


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
