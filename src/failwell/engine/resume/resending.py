"""Resumes a stalled run: each stalled step's message is sent again, for the same attempt.

Nothing is decided that would have to be carried on. The two copies share their step's key, so
whichever a worker claims first runs, and the other is refused.
"""

import time

from kombu.messaging import Producer

from failwell.adapters.brokers.republishing import republish
from failwell.context import AppContext
from failwell.core import records
from failwell.core.message import moment
from failwell.core.payloads import MissingKey
from failwell.core.records import Record, dump
from failwell.core.redaction.redact import one_line
from failwell.core.report import audit
from failwell.core.report.stall import stalls_in
from failwell.core.ticket import fresh
from failwell.engine.resume.choice import Options
from failwell.engine.stalls import halting, judging
from failwell.engine.step import orphans
from failwell.engine.step.attempt import Attempt
from failwell.errors import CannotResume, FailwellError
from failwell.store.interface import Change


def choose(context: AppContext, run: Record, options: Options) -> list[Attempt]:
    """The steps to send. It changes nothing."""

    def refuse(why: str) -> CannotResume:
        return CannotResume(one_line(f"Run {run.head.id} cannot be resumed: {why}"))

    if options.done or options.arguments:
        raise refuse(
            "it is stalled, and its first message may yet run. Cancel it, and then resume it with "
            "done or arguments."
        )
    chosen = []
    for step_key, stall in stalls_in(run).items():
        its_step = f"its step {stall.task}[{stall.step}]"
        if records.MESSAGE + step_key not in run.blobs:
            raise refuse(f"{its_step} has no saved message. Cancel it, and start it again.")
        try:
            attempt = orphans.revive(context, run, step_key)
        except MissingKey as error:
            raise CannotResume(f"Run {run.head.id} cannot be resumed here. {error}") from None
        if problem := _problem(run, attempt, options):
            raise refuse(f"{its_step} {problem}")
        chosen.append(attempt)
    return chosen


def _problem(run: Record, attempt: Attempt, options: Options) -> str | None:
    step = attempt.record
    if step.unsaved or step.unreadable:
        why = "".join(step.notes[:1])
        return f"has no saved message that can be sent. {why} Cancel it, and start it again."
    doubt = halting.may_have_run(run, step)
    if doubt and not (options.rerun_lost or step.repeatable or attempt.delivery.is_poll):
        return "may have run where the journal did not see it. Pass rerun_lost=True to send it."
    expires = moment(attempt.delivery.request.get("expires"))
    if expires and expires <= time.time() and not options.rerun_expired:
        return "is past its expires. Pass rerun_expired=True to run it all the same."
    return None


def resend(context: AppContext, run: Record, chosen: list[Attempt], producer: Producer) -> None:
    # First, so that the steps' tombstones outlast a copy however late it is.
    fields = {f"{records.FENCE}{one.record.step_key}:resent": "{}" for one in chosen}
    resumed = run.get(records.RESUMED)
    fields[records.RESUMED] = dump(resumed | {"count": resumed.get("count", 0) + 1, "at": run.now})
    names = ", ".join(f"{one.name}[{one.id}]" for one in chosen[:5]) + ", ..." * (len(chosen) > 5)
    history = audit.fields_for(run, resume=f"sent again what was stalled: {names}")
    context.store.update(run.head.id, Change(fields={**fields, **history}))
    for attempt in chosen:
        step, own = attempt.record, attempt.delivery.ticket
        ticket = own._replace(
            nonce=fresh(4), skip=step.skip, join=step.join, position=step.position
        )
        # A retry keeps its count, and the attempt that a resume has sent began without one.
        before = run.attempt(step.step_key, step.attempt_number - 1)
        afresh = step.state == "queued" and bool(step.attempt_number) and not before.retry_times
        message = attempt.delivery.message
        try:
            republish(context.app, producer, message, ticket, context.namespace, afresh)
        except Exception as error:
            raise FailwellError(
                f"The broker did not take a message of run {run.head.id} ({one_line(error)}). "
                "Nothing is lost: the run stalls again, and can then be resumed."
            ) from error
    judging.write(context, run, None)
