"""One attempt at one step, and its side of the journal: claim, commit, close."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from celery.app.task import Context
from celery.canvas import Signature
from kombu.exceptions import EncodeError

from failwell import points
from failwell.core import canvas, marks, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord, AttemptState, changed, taking_fields_of
from failwell.core.canvas import Request
from failwell.core.message import is_redelivered
from failwell.core.records import Record
from failwell.core.tally import Tally
from failwell.core.ticket import Ticket
from failwell.engine import finish, saving
from failwell.engine.containment import Contained
from failwell.engine.sending import Outgoing, Sender, current, first_record, now
from failwell.engine.step.body import Body
from failwell.engine.step.delivery import Delivery
from failwell.engine.step.outbox import Outbox, Phase
from failwell.store.guard import send
from failwell.store.interface import (
    OVERTAKEN,
    RETRIED,
    Change,
    Claim,
    Close,
    Store,
    Verdict,
    Write,
    key,
)

#: A step this quick cannot have been given up or cancelled unseen, so it skips one round trip.
QUICK_STEP = 0.05
#: As a share of the lease. Nobody is given up before it has been watched for a third of one.
SURELY_ALIVE = 0.25
#: In seconds: how long a message waits for a halt that is ending its step, and for an owner.
_HALT_TAKES, _CLOSE_TAKES = 3.0, 2.0
#: In seconds: how long one look for its fence serves.
_FRESH = 0.5
#: After these, the store can tell by itself that the run has succeeded.
_UNTROUBLED = ("succeeded", "retried", "replaced", "handed", "requeued")


class Attempt(Sender):
    """Only this class changes its attributes."""

    #: Whether it has found its fence, and until when that answer holds.
    _fence_seen = (False, 0.0)
    #: Whether a loop has found that it was given up, and when one last began an item.
    given_up, _last_item = False, 0.0

    def __init__(self, delivery: Delivery, owner: str, verdict: Verdict | None = None) -> None:
        ticket, request = delivery.ticket, delivery.request
        super().__init__(delivery.context, ticket.run)
        self.delivery, self.id, self.name = delivery, delivery.id, delivery.name
        self.body, self.outbox, self.tally = Body(), Outbox(delivery), Tally()
        self.record = first_record(ticket, self.id, self.name, request, request)
        #: Names the delivery that holds the step in the journal.
        self.owner = owner
        #: The journal's answer to its claim; ``None`` if there has been none.
        self.verdict = verdict
        #: It has been ended, here or elsewhere.
        self.over = False
        #: It is being ended by somebody other than the process that ran it.
        self.outside = False
        self.journal = delivery.context.journal
        self._claim: Claim | None = None
        #: The owners that it took the step from with no answer, whom the journal may still name.
        self._unconfirmed: tuple[str, ...] = ()
        #: Whether it has won the right to end the step, and when it last knew that it held it.
        self._committed, self._confirmed = False, time.monotonic()
        self._finish_by = records.SWEEP if tickets.UNTRACKED in ticket.flags else records.CLEAN
        self._blobs: dict[str, bytes] = {}

    @staticmethod
    def current() -> "Attempt | None":
        sender = current.get()
        return sender if isinstance(sender, Attempt) else None

    # What is known of it

    @property
    def live_request(self) -> Context:
        """Celery's own once the task runs; until then one like it."""
        if self.body.request is None:
            self.body.begin(self.delivery.celery_request(self.record.worker))
        return self.body.request

    @property
    def chord_slot(self) -> canvas.ChordSlot | None:
        live = self.live_request
        return canvas.chord_slot_of(live.group, live.group_index, live.chord)

    def following(self) -> canvas.Walk:
        return canvas.following(self.id, vars(self.live_request))

    @property
    def run_cancelled(self) -> bool:
        return bool(self.verdict and self.verdict.cancelled)

    @property
    def skipped_scope(self) -> marks.Scope | None:
        return marks.scope_to_skip(self.delivery.scopes, {self.record.skipped_by})

    @property
    def deaths(self) -> list[str]:
        return self.verdict.deaths.split() if self.verdict else []

    @property
    def redelivered(self) -> bool:
        return is_redelivered(self.delivery.request) or bool(self.deaths)

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier attempt at this step may have done some of its work."""
        again = self.record.attempt_number or self.delivery.request.get("retries")
        return bool(again or self.verdict is None or self.redelivered)

    @property
    def may_have_stood_still(self) -> bool:
        """Whether it may have been given up since it last asked."""
        return time.monotonic() - self._confirmed > self.context.settings.lease / 2

    # What its close will say

    @taking_fields_of(AttemptRecord)
    def note(self, **changes: object) -> None:
        self.record = changed(self.record, **changes)  # type: ignore[arg-type]

    def needs(self, finish_by: int) -> None:
        self._finish_by = max(self._finish_by, finish_by)

    def keep(self, name: str, blob: bytes) -> None:
        self._blobs[name] = blob

    def kept(self, prefix: str) -> dict[str, bytes]:
        return {name: blob for name, blob in self._blobs.items() if name.startswith(prefix)}

    def keep_value(self) -> bool:
        """Saves what the body returned, so that a resume goes on from it without running it."""
        # In a run with ``resumable=False``, it is the next step's argument.
        private = tickets.UNSAVED in self.delivery.ticket.flags
        if self.body.has_value and not (self.delivery.is_poll or private):
            with suppress(EncodeError):
                serializer = self.delivery.message.serializer
                packed = self.context.payloads.encode_value(self.body.value, serializer)
                self.keep(records.VALUE + self.delivery.ticket.step_key, packed)
                return True
        return False

    # As a sender

    def ticket_for(self, message: Outgoing) -> Ticket:
        sender = self.delivery.ticket.key + (":x" if self.outside else "")
        ticket = self.outbox.ticket_for(message, sender, self.live_request, bool(self.verdict))
        return ticket or self.new_run()

    def new_run(self) -> Ticket:
        """An errback is a run of its own, but its arguments came with this step's message."""
        ticket, ending = super().new_run(), self.outbox.phase is Phase.AFTER and not self.over
        unsaved = ending and tickets.UNSAVED in self.delivery.ticket.flags
        return ticket._replace(flags=ticket.flags + tickets.UNSAVED) if unsaved else ticket

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        self.outbox.sent(ticket, message)

    def lose_track(self, step_id: str) -> None:
        self.needs(records.SWEEP)
        self.outbox.sent_unnoted(step_id)

    def covers(self, canvas: Signature, options: Request) -> bool:
        return self.outbox.covers(canvas, options)

    def handing_on(self) -> AbstractContextManager[None]:
        phase = self.outbox.phase
        return self.outbox.during(
            Phase.HANDING_ON if phase in (Phase.BEFORE, Phase.BODY) else phase
        )

    # The journal

    def load_run(self, probe: bool = False) -> Record | None:
        run = self.delivery.ticket.run
        return self.journal.ask(lambda store: store.load(run), probe) if self.journal else None

    def is_fenced(self) -> bool:
        """It may ask for each member of a wide chord, and each answer costs the whole run."""
        if time.monotonic() > self._fence_seen[1]:
            fenced = (run := self.load_run()) and run.is_fenced(self.delivery.ticket.key)
            self._fence_seen = (bool(fenced), time.monotonic() + _FRESH)
        return self._fence_seen[0]

    def may_begin_item(self) -> bool:
        """False once it is known to be given up. It asks only after a gap of half a lease."""
        if self.outbox.phase is not Phase.BODY:
            return True  # A hook or an errback may rightly run behind the fence.
        last, self._last_item = self._last_item or self._confirmed, time.monotonic()
        if self._last_item - last > self.context.settings.lease / 2 and not self.given_up:
            with Contained("look for the fence of", self.name, self.id):
                self.given_up = self._is_given_up()
        return not self.given_up

    def _is_given_up(self) -> bool:
        ticket, run = self.delivery.ticket, self.load_run()
        if not (run and run.is_fenced(ticket.key)):
            return False
        state = run.step_states.get(ticket.step_key)
        if not state or state.attempt_number != ticket.attempt_number:
            return True
        # A redelivery's claim, which may be spooled, lifts the fence. A deadline lets it finish.
        return state.status != records.RETURNABLE and records.OVERRUN + ticket.key not in run.fields

    def update_run(self, change: Change) -> bool:
        run = self.delivery.ticket.run
        return bool(self.journal and self.journal.ask(lambda store: store.update(run, change)))

    def spool_claim(self, fields: dict[str, str], blobs: dict[str, bytes]) -> None:
        """Puts its claim by again, to bring these to a journal that has not heard of them."""
        if self.journal and (claim := self._claim):
            fields, blobs = claim.fields | fields, claim.blobs | blobs
            self._claim = claim = replace(claim, fields=fields, blobs=blobs)
            self.journal.keep([replace(claim, redeliverable=False)])

    def claim(self, waiting: bool = False, spool: bool = True) -> bool:
        """False if the step must not run. With no journal at hand, or a fault of ours, it may."""
        if self.verdict:
            return self.verdict.granted
        with Contained("record the start of", self.name, self.id):
            points.reach("before claiming")
            if self.journal:
                self._claim = self._claim or self._build_claim(waiting)
            return self._send_claim(spool)
        self.journal = None
        return True

    def claim_as_redelivery(self) -> bool:
        """After a refusal, once it is known that the owner's message came from the same queue."""
        if self._claim is None or not self.delivery.acks_late:
            return False
        self._claim = replace(self._claim, redeliverable=True)
        return self._send_claim(spool=True)

    def claim_past_fence(self) -> bool:
        """After a refusal, for a message that counts though its sender was given up."""
        if self._claim is None:
            return False
        self._claim = replace(self._claim, sender="")
        return self._send_claim(spool=True)

    def claim_after_halt(self) -> bool:
        """After a refusal. A halt that has no saved message lets this one end the step again."""
        return self._claim_while(lambda verdict: verdict.being_halted, _HALT_TAKES)

    def let_last_owner_close(self) -> bool:
        """True if it has not. If it lives, it is sending the successor or calling the errback."""
        patience = min(_CLOSE_TAKES, self.delivery.time_limit / 10)
        return self._claim_while(lambda verdict: verdict.granted, patience)

    def _claim_while(self, unsettled: Callable[[Verdict], bool], seconds: float) -> bool:
        journal, claim, until = self.journal, self._claim, time.monotonic() + seconds
        while journal and claim and self.verdict and unsettled(self.verdict):
            if time.monotonic() > until:
                break
            time.sleep(0.02)
            self.verdict = journal.ask(lambda store: store.claim(claim)) or self.verdict
        return bool(self.verdict and self.verdict.granted)

    def _send_claim(self, spool: bool) -> bool:
        journal, claim, planned = self.journal, self._claim, self.context.planned
        if journal is None or claim is None:
            return True
        self.verdict = journal.ask(lambda store: store.claim(claim))
        if self.verdict is None:
            if spool:
                # By the time of its replay, any other owner is a later one, not a dead one.
                journal.keep([replace(claim, redeliverable=False)])
            return True
        if self.verdict.unplanned:
            # A full journal gave up the run while this step waited.
            planned.clear()
            self._claim = full = self._build_claim(claim.waiting, with_plan=True)
            self.verdict = journal.ask(lambda store: store.claim(full)) or self.verdict
        # A full journal does not write a waiting claim.
        if self.verdict.granted and claim.fields and not claim.waiting:
            saving.note_planned(self.context, claim)
        return self.verdict.granted

    def _build_claim(self, waiting: bool = False, with_plan: bool = False) -> Claim:
        context, delivery = self.context, self.delivery
        ticket, request, message = delivery.ticket, delivery.request, delivery.message
        saved, record = saving.keep_message(
            context, message, request, self.record, flags=ticket.flags
        )
        acks_late = delivery.acks_late
        self.record = changed(
            record,
            state="waiting" if waiting else "running",
            arguments=record.arguments or saving.arguments(context, delivery.task, request, ticket),
            worker=record.worker or ("" if waiting else request.get("hostname") or ""),
            start=record.start or (0 if waiting else now()),
            acks_late=acks_late or record.acks_late,
            repeatable=acks_late or record.repeatable or delivery.retries_if_lost,
            expires=request.get("expires") or record.expires,
            queue=delivery.queue or record.queue,
            destination=record.destination or delivery.destination,
        )
        if request.get("stamps"):
            self.note(stamps=saving.stamps(context, delivery.task, request, ticket))
        plan = saving.Plan()
        if with_plan or tickets.PLAN in ticket.flags:
            plan = saving.plan_of(context, ticket, request, message)
        return Claim(
            ticket.run,
            ticket.step_key,
            ticket.attempt_number,
            self.owner,
            self.record.dump(),
            fields=plan.fields | {"parent": ticket.parent} if ticket.parent else plan.fields,
            blobs={records.MESSAGE + ticket.step_key: saved, **plan.blobs},
            ids=plan.ids,
            tags=plan.tags,
            finish_by=max(self._finish_by, plan.finish_by),
            lease=context.lease,
            task="" if delivery.is_poll else key(self.name),
            nonce=ticket.nonce,
            sender=ticket.sender,
            waiting=waiting,
            # Of a message that may be on several queues, that is known only after a refusal.
            redeliverable=acks_late and not self.record.queue,
        )

    def commit(self, returned: bool = False) -> bool:
        """Whether the step is still this attempt's to end. A fault of ours proves nothing."""
        if self.over or self._committed or self.journal is None:
            return not self.over
        if self.given_up or not self.claim(spool=False):
            return False
        age = time.monotonic() - self._confirmed
        # A second delivery can take the step at any moment.
        shared = self.deaths or self.delivery.acks_late
        if shared or (age > QUICK_STEP and not (returned and self._is_uncontested(age))):
            self._confirmed = time.monotonic()
            self._committed = self._begin_ending()
            return self._committed
        return True

    def _is_uncontested(self, age: float) -> bool:
        """Whether no rescuer, deadline or main process can have taken the step.

        A chord's member asks all the same, since its join must know of a cancel.
        """
        context, delivery = self.context, self.delivery
        return (
            age < SURELY_ALIVE * context.settings.lease
            and not (delivery.is_poll or self.live_request.chord)
            and tickets.DEADLINE not in delivery.ticket.flags
            and not context.worker.may_be_interrupted(self.owner)
        )

    def doubt(self) -> None:
        """The step may be taken from it at any moment, so it asks before it ends."""
        self._confirmed -= 2 * QUICK_STEP

    def _begin_ending(self, take_from: str | None = None) -> bool:
        run, step_key, number, *_ = self.delivery.ticket
        call = (run, step_key, number, self.owner, self.context.lease, take_from)
        verdict = self.journal and self.journal.ask(lambda store: store.begin_ending(*call))
        if not verdict and take_from:
            self._unconfirmed += (take_from,)
        if verdict and self.verdict:
            self.verdict = verdict
        return not verdict or verdict.granted

    def take_over(self, owner: str, take_from: str) -> bool:
        """Makes this process the one to end the step, and voids what the last one sent."""
        self.hold_as(owner)
        self.over = self.over or not self._begin_ending(take_from)
        return not self.over

    def hold_as(self, owner: str, verdict: Verdict | None = None, outside: bool = True) -> None:
        """The journal has given that owner the right to end the step."""
        self.owner, self.verdict = owner, verdict or self.verdict
        self.outside, self._committed = outside, True
        if self._claim:
            self._claim = replace(self._claim, owner=owner)

    def hand_over(self, lease: int, returnable: bool) -> None:
        """To an owner with no heartbeat, so that any worker takes it up after ``lease``."""
        assert self.journal is not None
        self.tally.wind_up()
        children, dispatched = self.outbox.children, self.outbox.dispatched
        self.needs(records.SWEEP if dispatched else records.CLEAN)
        loops = self.tally.summary() or self.record.loops
        self.note(loops=loops, sent=(children.records, children.ids), dispatched=dispatched)
        owner, self.owner = self.owner, self.context.temporary_owner()
        claim = self._build_claim()
        blobs = claim.blobs | children.messages | self._blobs
        claim = replace(claim, blobs=blobs, redeliverable=False, sender="", lease=lease)
        if not returnable:
            # Its body has finished, so a redelivery of its message must not take it back.
            claim = replace(claim, nonce=tickets.fresh(4))
        # From those owners alone, since a replay may repeat this when a rescuer has the step.
        claims = [replace(claim, take_from=one) for one in (owner, *self._unconfirmed)]
        if self.journal.ask(lambda store: send(store, claims)) is None:
            self.journal.keep(claims)
        self.over = True

    def take_up(self) -> None:
        """Goes on from where ``hand_over`` left off, once the job is this process's own."""
        record, children = self.record, self.outbox.children
        if record.sent:
            children.records.update(record.sent[0])
            children.ids.extend(record.sent[1])
        if record.dispatched:
            self.outbox.note_dispatched()
        self.note(deferred="", sent=None, dispatched=False)
        self.hold_as(self.owner)

    def abandon(self) -> None:
        """Somebody else has ended it."""
        self.over = True

    def close(
        self, state: AttemptState, status: str = records.CLOSED, keep_message: bool = False
    ) -> None:
        """Records how the attempt ended, and finishes the run if nothing else is left of it."""
        self._end()
        if journal := self.journal:
            with Contained("record the end of", self.name, self.id):
                close = self._build_close(state, status, keep_message)
                writes: list[Write] = [close]
                if self.verdict is None and (claim := self._claim):
                    blobs = dict(claim.blobs)  # It may bring an earlier step's checkpoints.
                    if not close.keep_message:
                        del blobs[records.MESSAGE + claim.step_key]
                    writes.insert(0, replace(claim, blobs=blobs))
                must_finish = journal.ask(lambda store: send(store, writes))
                if must_finish is None:
                    journal.keep(writes)
                elif must_finish:
                    journal.ask(self._finish_run)

    def close_by(self, write: Callable[[Store, Close], bool | None]) -> bool:
        """Closes as succeeded with a write that also stores the result. False if it did neither."""
        journal, must_finish = self.journal, None
        self.tally.wind_up()
        with Contained("record the end of", self.name, self.id):
            close = self._build_close("succeeded", records.CLOSED, self.record.cut)
            must_finish = journal.ask(lambda store: write(store, close)) if journal else None
        if journal is None or must_finish is None:
            return False
        self._end()
        if must_finish:
            journal.ask(self._finish_run)
        return True

    def _end(self) -> None:
        self.over = True
        self.outbox.enter(Phase.AFTER)
        self.tally.wind_up()

    def _build_close(self, state: AttemptState, status: str, keep_message: bool) -> Close:
        points.reach("before closing")
        delivery, outbox = self.delivery, self.outbox
        # Another process may have run them, if this one goes on from a kept value.
        loops = self.tally.summary() or self.record.loops
        items_failed = bool(loops and loops.get("failed"))
        to_redo = bool(loops and items_failed and loops.get("checkpoint", True))
        self.record = record = changed(
            self.record, state=state, end=now(), loops=loops, retry_times=outbox.retry_times
        )
        if outbox.retried and status != OVERTAKEN:
            status = RETRIED
        if state not in _UNTROUBLED or items_failed or record.cut or record.redo:
            self.needs(records.FINISH)
        # If this is the run's last open step, its chord should have sent the body.
        unsure = state == "succeeded" and not outbox.children.records
        unsure = unsure and bool(delivery.request.get("chord"))
        if unsure and (self.redelivered or record.queue):
            # An earlier delivery, or another queue's copy, may have sent it unseen by this run.
            self.needs(records.SWEEP)
        final = status in (records.CLOSED, records.RETURNABLE)
        counted = final and not delivery.is_poll and state not in ("replaced", "handed")
        return Close(
            delivery.ticket.run,
            delivery.ticket.step_key,
            record.attempt_number,
            self.owner,
            record.dump(),
            blobs=outbox.children.messages | self._blobs,
            ids=outbox.children.ids,
            finish_by=self._finish_by,
            lease=self.context.lease,
            status=status,
            children=outbox.children.records,
            keep_message=keep_message or outbox.retried or to_redo or record.redo,
            count=key(f"{state} {self.name}") if counted else "",
            unsure=unsure,
        )

    def _finish_run(self, store: Store) -> bool:
        """If this fails, the sweeper has another go."""
        run, body = self.delivery.ticket.run, self.delivery.request.get("chord")
        return finish.finish(self.context, store, run, None, body)
