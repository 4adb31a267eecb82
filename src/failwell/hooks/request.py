"""A message in the worker's main process: its arrival, and the endings that only it can see."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import Task
from celery.exceptions import Reject, TimeLimitExceeded, WorkerLostError
from celery.worker import state as worker_state

from failwell.adapters import compat, consumer, sentry
from failwell.adapters.handshake import Handshake
from failwell.adapters.transactions import fresh_connections
from failwell.context import AppContext, delivery_of
from failwell.core import marks, outcome
from failwell.core import ticket as tickets
from failwell.core.canvas import UNLOCK
from failwell.core.outcome import Ending, Requeued, Retried
from failwell.core.ticket import HEADER, Ticket
from failwell.engine import arrival
from failwell.engine.containment import Contained
from failwell.engine.sending import sending_as
from failwell.engine.step import classify, orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude, run_hooks
from failwell.engine.step.outbox import Phase
from failwell.engine.stops import Halt, Refused
from failwell.engine.undo import keeping
from failwell.hooks.backend import in_main_process
from failwell.hooks.tracer import Handed, new_attempt


class RequestHooks:
    """Mixed into each task's ``Request`` class."""

    id: str
    task: Task
    eta: datetime | None
    request_dict: dict[str, Any]
    time_start: float | None
    worker_pid: int | None
    acknowledged: bool
    send_event: Callable[..., None]

    _failwell_attempt: Attempt | None = None
    _failwell_delivery: Handed
    _failwell_requeued = False
    #: It was rejected for good, but SQS or a dead-letter exchange may bring it back.
    _failwell_returnable = False
    #: The handshake that is holding back its acknowledgement.
    _failwell_holding: Handshake | None = None
    _failwell_terminated = False
    #: The journal knows that this worker has the message.
    failwell_noted = False
    #: Gives back the token of a rate limit, for a task that never started.
    failwell_refund: Callable[[], object] = bool

    def __init_subclass__(cls, **options: Any) -> None:
        """Celery makes a subclass for each task, whose ``on_success`` calls no other."""
        super().__init_subclass__(**options)
        if on_success := vars(cls).get("on_success"):

            def let_go_first(self: RequestHooks, outcome: Any, **kwargs: Any) -> Any:
                self.failwell_let_go(claimed=True)
                answer = on_success(self, outcome, **kwargs)
                if not outcome[0]:
                    self.failwell_context.worker.put_down(self._failwell_owner, succeeded=True)
                return answer

            cls.on_success = let_go_first  # type: ignore[attr-defined]

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)  # type: ignore[call-arg]
        context, fields = self.task.failwell_context, self.request_dict
        self.failwell_context: AppContext = context
        self.failwell_received = time.monotonic()
        header = (message.headers or {}).get(HEADER)
        if isinstance(fields.get("headers"), dict):
            fields["headers"] = {k: v for k, v in fields["headers"].items() if k != HEADER}
        ticket = (
            tickets.packed_in(header, context.namespace, self.id) or self._failwell_find_ticket()
        )
        body = self.body  # type: ignore[attr-defined]
        raw = isinstance(body, bytes | str)
        if not raw:
            marks.carry_over(message.payload, body[2])
        content = (message.content_type, message.content_encoding, body) if raw else None
        queue = context.worker.delivering if (message.delivery_info or {}).get("exchange") else ""
        self._failwell_owner = owner = context.worker.new_owner(self)
        self._failwell_delivery = fields[HEADER] = (ticket, owner, content, queue)
        if self.eta:
            consumer.scheduled.add(self)
            if self.task.name != UNLOCK:
                self.failwell_note()

    def _failwell_find_ticket(self) -> str:
        with Contained("find the run of", self.task.name, self.id):
            return arrival.ticket_for(self.failwell_context, self._failwell_fields()).pack()
        return Ticket(tickets.run_id(), tickets.fresh(), flags=tickets.REUSED).pack()

    def _failwell_fields(self) -> dict[str, Any]:
        return self.request_dict | (compat.payload_of(self)[2] or {})

    def _failwell_new_attempt(self) -> Attempt:
        fields = self._failwell_fields()
        return new_attempt(self.failwell_context, self._failwell_delivery, fields, self.worker_pid)

    def _failwell_main(self) -> Attempt:
        """The attempt as this process sees it, for endings that the pool never reports."""
        if self._failwell_attempt is None:
            self._failwell_attempt = self._failwell_new_attempt()
            self._failwell_attempt.note(start=int((self.time_start or 0) * 1000))
        return self._failwell_attempt

    @contextmanager
    def _failwell_watching(self) -> Iterator[Attempt]:
        """Has the result backend tell this request of any ending that Celery stores meanwhile."""
        reset = in_main_process.set(self)
        try:
            with fresh_connections(), sending_as(attempt := self._failwell_main()):
                yield attempt
        finally:
            in_main_process.reset(reset)

    def failwell_note(self) -> None:
        """Tells the journal of a message that waits here, for its ETA or for a free process."""
        self.failwell_noted = True
        with Contained("record the arrival of", self.task.name, self.id):
            arrival.note_waiting(attempt := self._failwell_new_attempt())
            # Unless the journal is told later, the message would seem to be gone.
            self.failwell_noted = attempt.verdict is not None or attempt.journal is None

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        """The journal must have the message before the broker is told to forget it."""
        context = self.failwell_context
        self._failwell_attempt = None
        if context.journal and not self.task.acks_late:
            if (handshake := context.worker.handshake) is None:
                with Contained("record the start of", self.task.name, self.id):
                    attempt = self._failwell_new_attempt()
                    attempt.claim()
                    if HEADER in self.request_dict:
                        self.request_dict[HEADER] = attempt
            elif not handshake.given(number := delivery_of(self._failwell_owner)):
                self._failwell_holding = handshake
                handshake.hold(number, self.failwell_let_go)
        super().on_accepted(*args, **kwargs)  # type: ignore[misc]

    def acknowledge(self) -> None:
        if not self._failwell_holding:
            super().acknowledge()  # type: ignore[misc]

    def failwell_let_go(self, claimed: bool = False) -> None:
        """Sends the acknowledgement that was held back."""
        if handshake := self._failwell_holding:
            number = delivery_of(self._failwell_owner)
            if not (claimed or handshake.given(number)):
                with Contained("record the start of", self.task.name, self.id):
                    self._failwell_new_attempt().claim(spool=False)
            self._failwell_holding = None
            handshake.release(number)
            self.acknowledge()

    def revoked(self) -> bool:
        expires = self.expires  # type: ignore[attr-defined]
        expiring = expires and expires.timestamp() < time.time() + 1
        if expiring or self.id in worker_state.revoked or worker_state.revoked_stamps:
            return self._failwell_check_revoked(Ticket.unpack(self._failwell_delivery[0]))
        return bool(super().revoked())  # type: ignore[misc]

    def _failwell_check_revoked(self, ticket: Ticket) -> bool:
        arrival.lift_old_revoke(self.task.backend, self.id, ticket, worker_state.revoked)
        stamps = self.request_dict.get("stamped_headers")
        if tickets.REVOKE_LIFTED in ticket.flags:
            self.request_dict["stamped_headers"] = None
        try:
            with self._failwell_watching():
                if is_revoked := bool(super().revoked()):  # type: ignore[misc]
                    self.failwell_refund()
                return is_revoked
        finally:
            self.request_dict["stamped_headers"] = stamps
            if not self._failwell_main().over:
                self._failwell_attempt = None

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        self._failwell_terminated = True
        with self._failwell_watching():
            super().terminate(*args, **kwargs)  # type: ignore[misc]

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        """A cold shutdown, or a lost connection. The rescuer sees to an acknowledged step."""
        self.failwell_let_go()
        if not self.task.acks_late:
            self.failwell_context.worker.keep_in_hand(self)
        try:
            super().cancel(*args, **kwargs)  # type: ignore[misc]
        finally:
            if self.time_start and self.task.acks_late and not self.acknowledged:
                keeping.cut_off(attempt := self._failwell_main())
                conclude(attempt, Requeued())

    def reject(self, requeue: bool = False) -> None:
        self._failwell_requeued = requeue and not self.acknowledged
        self._failwell_returnable = not (requeue or self.acknowledged)
        super().reject(requeue)  # type: ignore[misc]

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)  # type: ignore[misc]
            return
        with self._failwell_watching() as attempt:
            if self.task.acks_late and getattr(self.task, "acks_on_timeout", None) is False:
                conclude(attempt, Requeued(crashed=True))
            super().on_timeout(soft, timeout)  # type: ignore[misc]

    def on_failure(
        self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False
    ) -> Any:
        self.failwell_let_go()
        answer = self._failwell_on_failure(exc_info, send_failed_event, return_ok)
        if return_ok or self._failwell_main().over:
            self.failwell_context.worker.put_down(self._failwell_owner)
        else:
            self.failwell_context.worker.keep_in_hand(self)
        return answer

    def _failwell_on_failure(
        self, exc_info: ExceptionInfo, send_failed_event: bool, return_ok: bool
    ) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        handle = super().on_failure  # type: ignore[misc]
        if isinstance(error, Refused):
            self.failwell_refund()
        if isinstance(error, Halt):
            self._failwell_announce(error.args[0])
        if isinstance(error, Halt) or (
            return_ok and not isinstance(error, Reject | WorkerLostError)
        ):
            return handle(exc_info, send_failed_event, return_ok)
        with self._failwell_watching() as attempt:
            if return_ok or isinstance(error, Reject):
                attempt.abandon()  # The pool process has seen to whatever the task itself raised.
            # As a retry, for retry_on_worker_lost.
            with attempt.outbox.during(Phase.RETRY), attempt.body.retrying(error):
                answer = handle(exc_info, send_failed_event, return_ok)
            if not return_ok and attempt.record.state in ("failed", "lost"):
                sentry.capture(exc_info.exc_info)
            if attempt.outbox.retried:
                conclude(attempt, Retried(outcome.lost(error)))
            elif self._failwell_requeued:
                conclude(attempt, Requeued(crashed=True))
            elif self.acknowledged and isinstance(error, WorkerLostError):
                orphans.interrupt(attempt, outcome.lost(error))
        return answer

    def _failwell_announce(self, event: str) -> None:
        if event == "revoked":
            self.send_event("task-revoked", terminated=False, signum=None, expired=False)
        elif event == "failed":
            self.send_event("task-failed", exception="see failwell.report", traceback="")
        elif event == "succeeded":
            self.send_event("task-succeeded", result=None, runtime=0)

    def failwell_failed(self, error: BaseException, trace: str | None) -> None:
        returnable = self._failwell_returnable and self.task.name != UNLOCK
        ending = replace(classify.failed_outside(error, trace), returnable=returnable)
        timed_out = isinstance(error, TimeLimitExceeded)
        if self._failwell_end(ending) and not (timed_out and compat.TIME_LIMIT_RUNS_HOOKS):
            try:
                raise error
            except BaseException:
                einfo = ExceptionInfo()
            run_hooks(self._failwell_main(), ending, einfo)

    def failwell_revoked(self, reason: str) -> None:
        self._failwell_end(classify.revoked(reason, asked_to_terminate=self._failwell_terminated))

    def _failwell_end(self, ending: Ending) -> bool:
        end = orphans.interrupt if self.time_start else orphans.end_unstarted
        return end(self._failwell_main(), ending)
