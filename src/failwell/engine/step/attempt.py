"""One attempt at one step, and its token in the journal: claim, commit, close."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from kombu import serialization
from kombu.exceptions import EncodeError

from failwell import points
from failwell.context import AppContext
from failwell.core import canvas, records
from failwell.core import ticket as tickets
from failwell.core.message import EMBEDDED, Message, pack_value
from failwell.core.records import dump
from failwell.core.redaction.redact import Redactor
from failwell.core.ticket import Ticket
from failwell.engine import finish, results, saving
from failwell.engine.containment import Contained
from failwell.engine.sending import current, now
from failwell.engine.step import arrival
from failwell.engine.step.step_sender import Phase, StepSender
from failwell.engine.step.tally import Tally
from failwell.store.guard import Journal, send
from failwell.store.interface import OVERTAKEN, RETRIED, Claim, Close, Write, key

#: A step this quick cannot have been given up or cancelled unseen, so it skips one round trip.
QUICK_STEP = 0.05

#: A message's content type, encoding and body; ``None`` where the worker has only its contents.
Content = tuple[str, str, Any] | None


class Attempt(StepSender):
    def __init__(
        self,
        context: AppContext,
        request: dict[str, Any],
        ticket: Ticket,
        owner: str,
        content: Content,
        queue: str = "",
    ) -> None:
        """``queue`` is given for a message that an exchange may have put on several."""
        super().__init__(context, request, ticket, owner)
        if queue:
            self.row["queue"] = queue
        self.task, self.journal, self.content = context.task(self.name), context.journal, content
        #: Celery's ``Request``, in the worker's main process.
        self.main_request: Any = None
        self.tally = Tally()
        #: When it last knew that the step was its own.
        self.confirmed = time.monotonic()
        #: It has won the right to end the step.
        self.committed = False
        #: It has been ended, here or elsewhere.
        self.over = False
        #: What the body raised, before Celery made it picklable.
        self.raised: BaseException | None = None
        #: What the body returned, as a list of one.
        self.returned: list[Any] = []
        #: The ``Retry`` or ``Ignore`` with which the body should have ended, having sent its heir.
        self.replacement: Exception | None = None
        #: While it may send a retry, the exception to blame, as a list of one.
        self.retry_cause: list[BaseException | None] = []
        self.stored_retry = False
        #: The call of a retry that the broker did not take, packed.
        self.unsent_retry = b""
        #: The last step of its replacement takes its id.
        self.keeps_id = False
        #: What follows it has been sent, so only its result is left to store.
        self.storing = False
        #: Why a chord whose members all succeeded could not send its body.
        self.join_error: BaseException | None = None
        #: The holder that it took the step from with no answer, whom the journal may still name.
        self.unconfirmed_from = ""
        self._claim: Claim | None = None
        self._chords_planned: list[tuple[str, str]] = []

    @staticmethod
    def current() -> "Attempt | None":
        sender = current.get()
        return sender if isinstance(sender, Attempt) else None

    @property
    def message(self) -> Message:
        request = self.request
        if self.content is None:
            embed = {name: request.get(name) for name in EMBEDDED}
            body = (request["args"], request["kwargs"], embed)
            self.content = serialization.dumps(body, self.context.app.conf.task_serializer)
        properties = request.get("properties") or {}
        return Message.of(request, properties, request.get("delivery_info") or {}, self.content)

    @cached_property
    def as_arrived(self) -> dict[str, Any]:
        """From the message, since the task may have changed its arguments in place."""
        with suppress(Exception):
            return self.request | self.message.request(self.context.accept)
        return self.request

    @cached_property
    def redactor(self) -> Redactor:
        return saving.redactor_for(self.context, self.task, self.as_arrived, self.ticket)

    @property
    def backend(self) -> Any:
        return results.backend_for(self.context, self.name)

    @property
    def home(self) -> str:
        """The module of the task's code."""
        return type(self.task).__module__ if self.task is not None else ""

    @property
    def acks_late(self) -> bool:
        return bool(self.task is not None and self.task.acks_late)

    @property
    def ended_here(self) -> bool:
        """As in ``on_failure``. A retry from there is a new run, with the same ids."""
        return self.over and self.row.get("state") != "late"

    @property
    def retries_if_lost(self) -> bool:
        """Celery's polling task does no work of its own, so polling again is always safe."""
        return self.name == canvas.UNLOCK or bool(getattr(self.task, "retry_on_worker_lost", False))

    @property
    def redelivered(self) -> bool:
        return arrival.is_redelivered(self.request) or bool(self.verdict and self.verdict.deaths)

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier attempt at this step may have done some of its work."""
        unsure = self.verdict is None or self.redelivered
        return bool(self.ticket.attempt_number or self.request.get("retries") or unsure)

    @property
    def may_have_stood_still(self) -> bool:
        """Whether it may have been given up since it last asked."""
        return time.monotonic() - self.confirmed > self.context.settings.lease / 2

    @property
    def cancelled(self) -> bool:
        return bool(self.verdict and self.verdict.cancelled)

    @property
    def chord_slot(self) -> canvas.ChordSlot | None:
        live_request = self.live_request
        return canvas.chord_slot_of(
            live_request.group, live_request.group_index, live_request.chord
        )

    def following(self) -> canvas.Walk:
        return canvas.following(self.id, vars(self.live_request))

    def keep_value(self) -> None:
        """Saves what the body returned, so that a resume goes on from it without running it."""
        if self.returned and self.name != canvas.UNLOCK:
            with suppress(EncodeError):
                packed = pack_value(self.returned[0], self.message.serializer)
                self.blobs[records.VALUE + self.ticket.step_key] = packed

    def claim(self, waiting: bool = False, keep: bool = True) -> bool:
        """False if the step must not run. With no journal at hand, it may."""
        journal = self.journal
        if journal is None:
            return True
        points.reach("before claiming")
        claim = self._claim = self._claim or self.build_claim(waiting)
        self.verdict = journal.ask(lambda store: store.claim(claim))
        if self.verdict is None:
            if keep:
                # By the time of its replay, any other holder is a later one, not a dead one.
                journal.keep([replace(claim, redeliverable=False)])
            return True
        if self.verdict.unplanned:
            # A full journal gave up the run while this step waited.
            self.context.planned.clear()
            saving.add_plan(self.context, claim, self.request, self.message)
            self.verdict = journal.ask(lambda store: store.claim(claim)) or self.verdict
        # A full journal does not write a waiting claim.
        if self.verdict.granted and self._chords_planned and not waiting:
            if len(self.context.planned) > 1000:
                self.context.planned.clear()
            self.context.planned.update(self._chords_planned)
        return self.verdict.granted

    def claim_as_redelivery(self) -> bool:
        """After a refusal, once it is known that the holder's message came from the same queue."""
        if self._claim is None or not self.acks_late:
            return False
        self._claim = replace(self._claim, redeliverable=True)
        return self.claim()

    def build_claim(self, waiting: bool = False) -> Claim:
        context, ticket, request, row = self.context, self.ticket, self.request, self.row
        message = self.message
        saved, remarks = saving.message_to_keep(context, message, request)
        row.update(remarks)
        row.setdefault("args", saving.arguments(context, self.task, request, ticket))
        if not waiting:
            row.setdefault("worker", request.get("hostname"))
            row.setdefault("start", now())
        if late := self.acks_late:
            row["late"] = True
        if late or self.retries_if_lost:
            row["repeatable"] = True
        if request.get("expires"):
            row["expires"] = request["expires"]
        claim = Claim(
            ticket.run,
            ticket.step_key,
            ticket.attempt_number,
            self.owner,
            dump(row | {"state": "waiting" if waiting else "running"}),
            blobs={records.MESSAGE + ticket.step_key: saved},
            finish_by=self.finish_by,
            lease=context.lease,
            task="" if self.name == canvas.UNLOCK else key(self.name),
            nonce=ticket.nonce,
            sender=ticket.sender,
            waiting=waiting,
            # Of a message that may be on several queues, that is known only after a refusal.
            redeliverable=late and "queue" not in row,
        )
        if ticket.parent:
            claim.fields["parent"] = ticket.parent
        if tickets.PLAN in ticket.flags:
            self._chords_planned = saving.add_plan(context, claim, request, message)
        return claim

    def commit(self) -> bool:
        """Whether the step is still this attempt's to end."""
        if self.over or self.committed or self.journal is None:
            return not self.over
        if self.verdict is None and not self.claim(keep=False):
            return False
        contested = self.verdict is not None and self.verdict.deaths
        if contested or time.monotonic() - self.confirmed > QUICK_STEP:
            self.confirmed = time.monotonic()
            self.committed = self.begin_ending()
            return self.committed
        return True

    def begin_ending(self, take_from: str | None = None) -> bool:
        journal, (run, step_key, attempt_number, *_) = self.journal, self.ticket
        if journal is None:
            return True
        verdict = journal.ask(
            lambda store: store.begin_ending(
                run, step_key, attempt_number, self.owner, self.context.lease, take_from
            )
        )
        if verdict is None and take_from:
            self.unconfirmed_from = take_from
        if verdict and self.verdict is not None:
            self.verdict = verdict
        return verdict is None or verdict.granted

    def take_over(self, owner: str, take_from: str) -> bool:
        """Makes this process the one to end the step, and voids what the last one sent."""
        self.hold_as(owner)
        self.over = self.over or not self.begin_ending(take_from)
        return not self.over

    def hold_as(self, owner: str) -> None:
        self.owner = owner
        self.outside = self.committed = True
        if self._claim:
            self._claim = replace(self._claim, owner=owner)

    def close(self, state: str, status: str = records.CLOSED, keep_message: bool = False) -> None:
        """Records how the attempt ended, and finishes the run if nothing else is left of it."""
        self.over, self.phase = True, Phase.AFTER
        self.tally.wind_up()
        if self.journal:
            with self._contained():
                self._send(self.journal, self._closing(state, status, keep_message))

    def succeed_by(self, write: Callable[[Any, Close], bool | None]) -> bool:
        """Closes as succeeded with a write that also stores the result. False if it did neither."""
        self.tally.wind_up()
        journal, must_finish = self.journal, None
        with self._contained():
            close = self._closing("succeeded", records.CLOSED, "cut" in self.row)
            must_finish = journal.ask(lambda store: write(store, close)) if journal else None
        if journal is None or must_finish is None:
            return False
        self.over, self.phase = True, Phase.AFTER
        if must_finish:
            self._finish(journal)
        return True

    def _closing(self, state: str, status: str, keep_message: bool) -> Close:
        points.reach("before closing")
        ticket, row = self.ticket, self.row
        row.update(state=state, end=now())
        if loops := self.tally.as_row():
            row["loops"] = loops
        if self.retried and status != OVERTAKEN:
            status = RETRIED
        troubled = state not in ("succeeded", "retried", "replaced", "handed", "requeued")
        if troubled or self.tally.failed or "cut" in row or "redo" in row:
            self.finish_by = max(self.finish_by, records.FINISH)
        final = status in (records.CLOSED, records.RETURNABLE)
        counted = final and self.name != canvas.UNLOCK and state not in ("replaced", "handed")
        close = Close(
            ticket.run,
            ticket.step_key,
            ticket.attempt_number,
            self.owner,
            dump(row),
            blobs=self.blobs,
            ids=self.child_ids,
            finish_by=self.finish_by,
            lease=self.context.lease,
            status=status,
            children=self.children,
            keep_message=keep_message or self.retried or self.tally.resumable or "redo" in row,
            count=key(f"{state} {self.name}") if counted else "",
        )
        # If this is the run's last token, its chord should have sent the body.
        close.unsure = (
            state == "succeeded" and not self.children and bool(self.request.get("chord"))
        )
        if close.unsure and (self.redelivered or "queue" in row):
            # An earlier delivery, or another queue's copy, may have sent it unseen by this run.
            close.finish_by = records.SWEEP
        return close

    def _send(self, journal: Journal, close: Close) -> None:
        writes: list[Write] = [close]
        if self.verdict is None and self._claim:
            if not close.keep_message:
                self._claim.blobs = {}
            writes.insert(0, self._claim)
        must_finish = None
        with self._contained():
            must_finish = journal.ask(lambda store: send(store, writes))
        if must_finish is None:
            journal.keep(writes)
        elif must_finish:
            self._finish(journal)

    def _finish(self, journal: Journal) -> None:
        run, body = self.ticket.run, self.request.get("chord")
        with self._contained():
            journal.ask(lambda store: finish.finish(self.context, store, run, None, body))

    def _contained(self) -> Contained:
        """The upkeep has another go."""
        return Contained("record the end of", self.name, self.id)
