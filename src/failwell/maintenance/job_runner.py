"""Does the jobs that have fallen due. ``engine/jobs.py`` says what a job is."""

import time
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from failwell.context import AppContext
from failwell.core import outcome, records
from failwell.core.outcome import Ending, Retried, Skipped
from failwell.core.records import Record
from failwell.engine import alerts, finish, jobs
from failwell.engine.forget import erasing
from failwell.engine.jobs import Job
from failwell.engine.joining import calls
from failwell.engine.resume import resuming
from failwell.engine.sending import sending_as
from failwell.engine.start import deadlines, unsent
from failwell.engine.step import deferring, orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude, go_on
from failwell.engine.step.outbox import Phase
from failwell.maintenance.complaints import Complaints
from failwell.operate.batch import driving

#: How many timed jobs are taken at once, and for how many seconds in one round.
_BATCH, _PATIENCE = 20, 2.0


def run(context: AppContext, job: Job) -> None:
    if job.state:
        # First, so that the job stays due for a worker that has the keys.
        names = [kind + job.name for kind in (records.MESSAGE, records.VALUE, records.DEFERRED)]
        context.payloads.require_keys(context.store.blobs(job.run, names).values())
    if taken := jobs.take(context, job):
        with jobs.doing(context, taken):
            if record := context.store.load(job.run):
                _RUNNERS[job.kind](context, record, taken)


def run_timed(context: AppContext, complaints: Complaints, stopping: Callable[[], bool]) -> None:
    if context.journal and context.journal.is_catching_up:
        return
    store, until = context.store, time.monotonic() + _PATIENCE
    while time.monotonic() < until and (due := jobs.timed_and_due(store, _BATCH)):
        swaps = []
        for job in takewhile(lambda _: not stopping(), due):
            with complaints.about(job.run or job.name):
                try:
                    (driving.as_a_job if job.kind == "batch" else run)(context, job)
                    swaps.append(jobs.put_off(job, None))
                except jobs.NotYet as wait:
                    swaps.append(jobs.put_off(job, *wait.args))
        store.swap_memos(swaps)
        if stopping():
            return


def _on_end(context: AppContext, record: Record, job: Job) -> None:
    finish.send_handlers(context, context.store, record, job, again=True)


def _deferred(context: AppContext, record: Record, job: Job) -> None:
    """Takes up an attempt where it left off. One whose payload cannot be read counts as lost."""
    kind = records.VALUE if job.kind == "value" else records.DEFERRED
    blobs = context.store.blobs(job.run, [records.MESSAGE + job.name, kind + job.name])
    attempt = orphans.revive(context, record, job.name, blobs.get(records.MESSAGE + job.name))
    attempt.take_up()
    try:
        rest = _rest_of(attempt, record, job, blobs[kind + job.name])
    except Exception:
        rest = partial(orphans.rescue, attempt, record)
    rest()


def _call(context: AppContext, record: Record, job: Job) -> None:
    attempt = orphans.revive(context, record, job.name)
    attempt.take_up()
    calls.send(attempt)


def _rest_of(attempt: Attempt, record: Record, job: Job, payload: bytes) -> Callable[[], object]:
    payloads = attempt.context.payloads
    if job.kind == "value":
        return partial(go_on, attempt, payloads.decode_value(payload))
    if job.kind == "retry":
        return partial(_send_retry, attempt, payloads.decode_retry(payload))
    if scope := attempt.skipped_scope:
        return partial(conclude, attempt, Skipped(scope))
    saved = payloads.decode_ending(payload)
    error = attempt.delivery.backend.exception_to_python(saved["error"])
    ending = Ending(
        saved["step"],
        saved["state"],
        error,
        saved["traceback"],
        store_own=saved["store_own"],
        returnable=saved["returnable"],
        description=attempt.record.error,
    )
    return partial(orphans.conclude_deferred, attempt, record, ending)


def _send_retry(attempt: Attempt, call: list[object]) -> None:
    try:
        with sending_as(attempt), attempt.outbox.during(Phase.RETRY):
            attempt.context.app.signature(attempt.name, *call).apply_async()
    except Exception as error:
        if not deferring.keep_retry(attempt, error, call):
            conclude(attempt, outcome.failed(error))
            return
    conclude(attempt, Retried())


_RUNNERS: dict[jobs.Kind, Callable[[AppContext, Record, Job], None]] = {
    "on_end": _on_end,
    "alert": alerts.take_up,
    "resume": resuming.carry_on,
    "ending": _deferred,
    "value": _deferred,
    "retry": _deferred,
    "call": _call,
    "send": unsent.send_rest,
    "erase": erasing.carry_on,
    "deadline": deadlines.keep,
}
