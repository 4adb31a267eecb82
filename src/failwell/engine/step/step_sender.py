"""What the messages that a step publishes are: its next turn, its successors, or new runs."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from celery.app.task import Context

from failwell.context import AppContext
from failwell.core import canvas, marks
from failwell.core import ticket as tickets
from failwell.core.canvas import Sig
from failwell.core.records import Row
from failwell.core.ticket import Ticket, digest, fresh
from failwell.engine import saving
from failwell.engine.sending import Outgoing, Parent, first_row
from failwell.store.interface import Verdict


class Phase(enum.Enum):
    """What a message that is published now means."""

    BEFORE = "the task's body has not begun: a new run, as a rule"
    BODY = "a new run, unless it carries this step's id, chain or callbacks"
    RETRY = "this step's next turn"
    HANDING_ON = "it takes over from this step"
    ONWARD = "the body has returned: what follows this step"
    AFTER = "hooks and errbacks: a new run"


class StepSender(Parent):
    def __init__(
        self, context: AppContext, request: dict[str, Any], ticket: Ticket, owner: str
    ) -> None:
        super().__init__(context, ticket, owner)
        self.id, self.name = str(request["id"]), str(request["task"])
        #: As it arrived. The task may change the live one.
        self.request = request
        self.scopes: list[marks.Scope] = marks.scopes(request)
        self.row: Row = first_row(ticket, self.id, self.name, request, request)
        #: The journal's answer to its claim; ``None`` if there has been none.
        self.verdict: Verdict | None = None
        self.phase = Phase.BEFORE
        #: It is being ended by somebody other than the process that ran it.
        self.outside = False
        self.retried = False
        self.handed_on = False
        #: The task changed its chain or callbacks, so the journal's plan is out of date.
        self.replan = False
        #: The chord whose join is under way.
        self.joining = ""
        #: The ``allow_failure`` scope that its successors skip.
        self.skip = ""

    @cached_property
    def as_arrived(self) -> dict[str, Any]:
        return self.request

    @cached_property
    def live_request(self) -> Any:
        """The live request once the task runs; until then one like it."""
        hidden = (tickets.HEADER, marks.ALLOW, marks.ON_END)
        request = {name: value for name, value in self.request.items() if name not in hidden}
        return Context(request, called_directly=False)

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            if self.phase is phase:
                self.phase = before

    @contextmanager
    def handing_on(self) -> Iterator[None]:
        in_body = self.phase in (Phase.BEFORE, Phase.BODY)
        with self.during(Phase.HANDING_ON if in_body else self.phase):
            yield

    @cached_property
    def _own_ids(self) -> set[str]:
        return {self.id, *canvas.following(self.id, self.request).ids}

    def _takes_over(self, step_id: object, call: Sig, rest: dict[str, Any]) -> bool:
        """Whether something that the body publishes goes on with this step's workflow."""
        request = self.request
        if str(step_id) == self.id:
            return True
        if not (request.get("chain") or request.get("callbacks")):
            return False
        if not self._own_ids.isdisjoint({str(step_id), *canvas.following("", rest).ids}):
            return True
        # A callback has no id until it is sent.
        sent = [call, *canvas.listed(rest.get("callbacks"))]
        own = canvas.listed(request.get("callbacks"))
        return any(canvas.is_call_of(callback, one) for callback in own for one in sent)

    def covers(self, canvas: Any, options: dict[str, Any]) -> bool:
        if self.phase not in (Phase.BEFORE, Phase.BODY):
            return self.phase is not Phase.AFTER
        merged = {**canvas.options, **options}
        if merged.get("chord") and merged.get("group_id") == self.request.get("group"):
            return True
        rest = {"chain": merged.get("chain"), "callbacks": merged.get("link")}
        return self._takes_over(merged.get("task_id"), {}, rest)

    def is_retry(self, step_id: object) -> bool:
        return self.phase is Phase.RETRY and str(step_id) == self.id

    def ticket_for(self, message: Outgoing) -> Ticket:
        own, phase = self.ticket, self.phase
        sender = own.key + (":x" if self.outside else "")
        if phase is Phase.AFTER:
            return self.new_run()
        if message.id == self.id and self.scopes and marks.ALLOW not in message.embed:
            message.embed[marks.ALLOW] = self.request[marks.ALLOW]
        if message.id == self.id and message.task == self.name:
            # Celery makes them afresh, unmasked.
            message.headers.update(saving.own_reprs(self.context, self.as_arrived, own))
        if self.is_retry(message.id):
            # A plan that the journal has not confirmed goes along: the retry may overtake it.
            flags = own.flags if self.verdict is None else own.flags.replace(tickets.PLAN, "")
            if self.verdict is None and marks.ON_END in self.request:
                message.embed[marks.ON_END] = self.request[marks.ON_END]
            return own._replace(
                attempt_number=own.attempt_number + 1, nonce=fresh(4), sender=sender, flags=flags
            )
        # The journal may meet what this step sends before it has heard of the step.
        unheard = "" if self.verdict else tickets.PLAN + tickets.UNTRACKED
        if self.joining:
            # Whichever member sends the body, it is one step; unless the chord may come again.
            join = digest(self.joining)
            whose = (join, own.step_key) if tickets.REUSED in own.flags else join
            return self.child(message, whose, unheard, sender=sender, skip=self.skip, join=join)
        flags = tickets.PLAN
        if phase is Phase.ONWARD:
            flags = self._onward_flags(message)
        elif phase is not Phase.HANDING_ON and not self._joins_my_chord(message):
            if not self._takes_over(message.id, message.call, message.embed):
                return self.new_run()
        seed = (own.step_key, self.request.get("retries") or 0)
        return self.child(message, seed, flags + unheard, sender=sender, skip=self.skip)

    def _joins_my_chord(self, message: Outgoing) -> bool:
        group = message.headers.get("group")
        return bool(message.embed.get("chord") and group and group == self.request.get("group"))

    def _onward_flags(self, message: Outgoing) -> str:
        live_request = self.live_request
        if not live_request.callbacks:
            return tickets.PLAN if self.replan else ""
        chained = canvas.following(self.id, {"chain": live_request.chain}).ids
        return tickets.PLAN + ("" if message.id in chained else tickets.LINKED)

    def lose_track(self, step_id: str) -> None:
        super().lose_track(step_id)
        # Or the Retry or Ignore that comes next would be taken for a stop.
        self.handed_on |= step_id == self.id or self.phase is Phase.HANDING_ON

    def sent(self, ticket: Ticket, message: Outgoing) -> None:
        if ticket.run != self.ticket.run:
            return
        if ticket.step_key == self.ticket.step_key:
            self.retried = True
            self.row["next"] = {name: message.headers.get(name) for name in ("eta", "expires")}
        elif self.phase is not Phase.ONWARD and not self.joining:
            sibling = self.phase is not Phase.HANDING_ON and self._joins_my_chord(message)
            self.handed_on = self.handed_on or message.id == self.id or not sibling
        super().sent(ticket, message)
