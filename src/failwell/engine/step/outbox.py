"""What an attempt has sent, and what each message is: its retry, a successor, or a new run."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from celery.app.task import Context
from celery.canvas import Signature

from failwell.core import canvas, marks
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import Request, Sig
from failwell.core.ticket import Ticket, digest, fresh
from failwell.engine import saving
from failwell.engine.partial import carried
from failwell.engine.sending import Children, Outgoing
from failwell.engine.step.delivery import Delivery


class Phase(enum.Enum):
    """What a message that is published now means."""

    BEFORE = "the task's body has not begun: a new run, as a rule"
    BODY = "a new run, unless it carries this step's id, chain or callbacks"
    RETRY = "this step's next attempt"
    HANDING_ON = "it takes over from this step"
    ONWARD = "the body has returned: what follows this step"
    AFTER = "hooks and errbacks: a new run"


class Outbox:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self.children = Children(delivery.context, delivery.ticket)
        self.phase = Phase.BEFORE
        #: The chord whose join is under way.
        self.joining = ""
        #: As in its record, once the broker has its retry.
        self.retry_times: dict[str, str | None] | None = None
        #: The call of a retry that the broker did not take, packed.
        self.unsent_retry = b""
        #: It has sent something that goes on with its workflow.
        self.handed_on = False
        #: All that follows it has been sent, so only its result is left to store.
        self.dispatched = False
        #: What the journal has missed of its failures, packed.
        self.note = ""
        #: The ``allow_failure`` scope whose remaining steps are to be skipped.
        self._skip = ""
        self._rerouted = False

    @property
    def retried(self) -> bool:
        return bool(self.retry_times or self.unsent_retry)

    def enter(self, phase: Phase) -> None:
        self.phase = phase

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            if self.phase is phase:
                self.phase = before

    @contextmanager
    def in_join(self, group: str) -> Iterator[None]:
        before, self.joining = self.joining, group
        try:
            yield
        finally:
            self.joining = before

    def note_dispatched(self) -> None:
        self.dispatched = True

    def note_rerouted(self) -> None:
        """The task changed its chain or callbacks, so the journal's plan is out of date."""
        self._rerouted = True

    def keep_retry(self, call: bytes) -> None:
        self.unsent_retry = call

    def carry(self, note: str) -> None:
        self.note = note

    def skip(self, scope: marks.Scope) -> None:
        self._skip = scope.id

    def is_retry(self, step_id: object) -> bool:
        return self.phase is Phase.RETRY and str(step_id) == self._delivery.id

    def covers(self, signature: Signature, options: Request) -> bool:
        if self.phase not in (Phase.BEFORE, Phase.BODY):
            return self.phase is not Phase.AFTER
        if self.joining:  # A poll sends its chord's body from its own.
            return True
        merged = {**signature.options, **options}
        rest = {"chain": merged.get("chain"), "callbacks": merged.get("link")}
        later = canvas.listed(rest["chain"]) + canvas.listed(signature.kwargs.get("body"))
        if self._ends_in_my_chord(merged.get("group_id"), merged | {"chain": later}):
            return True
        return self._takes_over(merged.get("task_id"), {}, rest)

    def ticket_for(
        self, message: Outgoing, sender: str, live: Context, recorded: bool
    ) -> Ticket | None:
        """``None`` for a new run. ``recorded`` says whether the journal has heard of this step."""
        delivery, phase = self._delivery, self.phase
        own = delivery.ticket
        if phase is Phase.AFTER:
            return None
        if message.id == delivery.id:
            self._carry_over(message)
            if phase is Phase.RETRY:
                return self._retry_ticket(message, sender, recorded)
        # The journal may meet what this step sends before it has heard of the step.
        flags, join = "" if recorded else tickets.PLAN + tickets.UNTRACKED, ""
        seed: object = (own.step_key, delivery.request.get("retries") or 0)
        if self.joining:
            # Whichever member sends the body, it is one step; unless the chord may come again.
            join = digest(self.joining)
            seed = (join, own.step_key) if tickets.REUSED in own.flags else join
        elif phase is Phase.ONWARD:
            flags += self._onward_flags(message, live)
        elif (
            phase is Phase.HANDING_ON
            or self._joins_my_chord(message)
            or self._takes_over(message.id, message.call, message.embed)
        ):
            flags += tickets.PLAN
        else:
            return None
        if (self.note or not recorded) and self._add_notes(message, recorded):
            flags += tickets.PLAN * (
                tickets.PLAN not in flags
            )  # A claim brings them with its plan.
        return self.children.ticket_for(message, seed, flags, sender, skip=self._skip, join=join)

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        own = self._delivery.ticket
        if ticket.run != own.run:
            return
        if ticket.step_key == own.step_key:
            self.retry_times = {name: message.headers.get(name) for name in ("eta", "expires")}
            # A poll's messages differ in nothing that matters.
            if not self._delivery.is_poll:
                retry = self.children.keep(ticket, message, AttemptRecord())
                self.retry_times |= {"to": retry.destination, "unsaved": retry.unsaved}
            return
        if self.phase is not Phase.ONWARD and not self.joining:
            sibling = self.phase is not Phase.HANDING_ON and self._joins_my_chord(message)
            self.handed_on |= message.id == self._delivery.id or not sibling
        self.children.add(ticket, message)

    def sent_unnoted(self, step_id: str) -> None:
        # Or the Retry or Ignore that comes next would be taken for a stop.
        self.handed_on |= step_id == self._delivery.id or self.phase is Phase.HANDING_ON

    def _carry_over(self, message: Outgoing) -> None:
        """What Celery drops from a message that has this step's id."""
        delivery = self._delivery
        if scopes := delivery.request.get(marks.ALLOW):
            message.embed.setdefault(marks.ALLOW, scopes)
        if undos := delivery.request.get(marks.UNDO):
            message.embed.setdefault(marks.UNDO, undos)
        if message.task == delivery.name:
            masks = saving.own_reprs(delivery.context, delivery.decoded, delivery.ticket)
            message.headers.update(masks)

    def _add_notes(self, message: Outgoing, recorded: bool) -> bool:
        """Its own, and those that came with its message, unless its claim has brought them."""
        notes = [] if recorded else carried.in_message(self._delivery.request)
        if notes := [*notes, *filter(None, [self.note])][: carried.MOST]:
            message.embed[marks.NOTES] = notes
        return bool(notes)

    def _retry_ticket(self, message: Outgoing, sender: str, recorded: bool) -> Ticket:
        own, request = self._delivery.ticket, self._delivery.request
        # A plan that the journal has not confirmed goes along: the retry may overtake it.
        flags = own.flags.replace(tickets.PLAN, "") if recorded else own.flags
        if not recorded and marks.ON_END in request:
            message.embed[marks.ON_END] = request[marks.ON_END]
        self._add_notes(message, recorded)
        number = own.attempt_number + 1
        return own._replace(attempt_number=number, nonce=fresh(4), sender=sender, flags=flags)

    def _onward_flags(self, message: Outgoing, live: Context) -> str:
        if not live.callbacks:
            return tickets.PLAN * self._rerouted
        chained = canvas.following(self._delivery.id, {"chain": live.chain}).ids
        return tickets.PLAN + ("" if message.id in chained else tickets.LINKED)

    @cached_property
    def _own_ids(self) -> set[str]:
        delivery = self._delivery
        return {delivery.id, *canvas.following(delivery.id, delivery.request).ids}

    def _takes_over(self, step_id: object, call: Sig, rest: Request) -> bool:
        """Whether something that the body publishes goes on with this step's workflow."""
        request = self._delivery.request
        if str(step_id) == self._delivery.id:
            return True
        if not (request.get("chain") or request.get("callbacks")):
            return False
        if not self._own_ids.isdisjoint({str(step_id), *canvas.following("", rest).ids}):
            return True
        # A callback has no id until it is sent.
        sent = [call, *canvas.listed(rest.get("callbacks"))]
        own = canvas.listed(request.get("callbacks"))
        return any(canvas.is_call_of(callback, one) for callback in own for one in sent)

    def _joins_my_chord(self, message: Outgoing) -> bool:
        return self._ends_in_my_chord(message.headers.get("group"), message.embed)

    def _ends_in_my_chord(self, group: object, rest: Request) -> bool:
        """Of a chain that ``add_to_chord`` sends, only the last step is a member."""
        request = self._delivery.request
        if not request.get("chord"):
            return False
        walk = canvas.following("", {"chain": rest.get("chain")})
        around = canvas.chords_around(walk, canvas.chord_slot_of(group, None, rest.get("chord")))
        return any(slot.group == request.get("group") for slot, _ in around)
