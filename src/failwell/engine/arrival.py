"""A message reaches a worker: which step it is, and whether it ends before it can start."""

import time
from dataclasses import replace
from typing import Any

from celery import states
from celery.backends.base import Backend
from celery.exceptions import NotRegistered
from celery.utils.collections import LimitedSet

from failwell.adapters import compat, consumer
from failwell.adapters.results import results_in
from failwell.adapters.transactions import fresh_connections
from failwell.context import AppContext
from failwell.core import canvas, outcome, outline, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import Request
from failwell.core.message import Message, id_at_broker, is_redelivered
from failwell.core.ticket import HEADER, Ticket, digest, fresh
from failwell.engine.step import orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.engine.step.delivery import Delivery
from failwell.store.interface import Store, key

_UNTICKETED = tickets.PLAN + tickets.FOREIGN + tickets.REUSED


def ticket_for(context: AppContext, request: Request) -> Ticket:
    """For a message that has none: a step that the journal expects, or the first of a run."""
    # SQS may deliver a message twice without a sign. Then both get the same ticket.
    seed = (context.namespace, id_at_broker(request) or fresh(16))
    new = Ticket(tickets.run_id(*seed), digest(*seed), 0, digest(*seed, size=4), flags=_UNTICKETED)
    may_be_known = is_redelivered(request) or request.get("parent_id") or request.get("retries")
    if context.journal and may_be_known:
        if known := context.journal.ask(lambda store: _expected(store, request, new)):
            return known
    group = _outermost_group(request)
    if group is None:
        return new
    # Nobody has said how many members there are, but they all name the same group.
    run = tickets.run_id(context.namespace, group)
    position = index if isinstance(index := request.get("group_index"), int) else 0
    return new._replace(run=run, flags=_UNTICKETED + tickets.UNTRACKED, position=position)


def _expected(store: Store, request: Request, new: Ticket) -> Ticket | None:
    """A redelivery of a message that had no ticket, or a step sent by a worker without failwell."""
    step_id = str(request["id"])
    for run in sorted(store.find(key(step_id)), key=lambda run: run != new.run):
        record = store.load(run)
        if record is None:
            continue
        flags = _UNTICKETED + record.flags
        if new.step_key in record.step_states:
            return new._replace(run=run, flags=flags)
        for name, state in record.step_states.items():
            attempt = record.latest(name)
            if attempt.id == step_id and (
                state.nonce == new.nonce or _stands_for(request, state, attempt)
            ):
                nonce = state.nonce or new.nonce
                return Ticket(run, name, state.attempt_number, nonce, flags=flags)
        if record.head.state == "running":
            return new._replace(run=run, flags=flags + tickets.UNTRACKED)
    return None


def _stands_for(request: Request, step_state: records.StepState, attempt: AttemptRecord) -> bool:
    """The same id is no proof: of two messages that share a step key, one is dropped."""
    if is_redelivered(request) and step_state.owner and not id_at_broker(request):
        return step_state.open or attempt.state == "lost"
    replaces_it = int(request.get("replaced_task_nesting") or 0) > attempt.depth
    return replaces_it and step_state.status == records.QUEUED


def _outermost_group(request: Request) -> str | None:
    if request["task"] == canvas.UNLOCK:
        group, body = request["args"][:2]
        walk, own = canvas.Walk(), canvas.chord_slot_of(group, None, body)
    else:
        walk = canvas.following(request["id"], request)
        own = canvas.chord_slot_of(request.get("group"), None, request.get("chord"))
    found = [request.get("group"), *(leaf.options.get("group_id") for leaf in walk.leaves[-1:])]
    # A group that this message will send itself is no sign of siblings.
    found = [group for group in found if group not in walk.groups]
    for chord_slot, body_walk in canvas.chords_around(walk, own):
        last = [leaf.options.get("group_id") for leaf in body_walk.leaves[-1:]]
        found += [chord_slot.group, *(group for group in last if group not in body_walk.groups)]
    return next((str(group) for group in reversed(found) if group), None)


def note_waiting(attempt: Attempt) -> None:
    """Records a step that waits in a worker, and ends it at once if its run is cancelled."""
    if attempt.claim(waiting=True, spool=False) and attempt.run_cancelled:
        if not attempt.delivery.is_poll and attempt.take_over(attempt.owner + "c", ""):
            conclude(attempt, outcome.run_cancelled())


def lift_old_revoke(backend: Backend, step_id: str, ticket: Ticket, revoked: LimitedSet) -> None:
    """Workers remember a revoked id for hours, and a resume sends that id again."""
    if not (ticket.resumed and step_id in revoked):
        return
    if compat.STORES_REVOKES and (results := results_in(backend)).readable:
        with fresh_connections():
            # The resume forgot the stored REVOKED, so one that is there is newer.
            is_old = results.read(step_id).state != states.REVOKED
    else:
        age = time.monotonic() - consumer.revoked_at(step_id)
        is_old = time.time() - age < ticket.resumed / 1000
    if is_old:
        revoked.discard(step_id)


def end_undeliverable(context: AppContext, message: Any, error: Exception) -> bool:
    """The worker cannot run a message: its task is unknown here, or it cannot be read.

    False if its step has since been resumed or closed, with a result that Celery must not replace.
    """
    headers = message.headers or {}
    content = (message.content_type, message.content_encoding, message.body)
    saved = Message.of(headers, message.properties or {}, message.delivery_info or {}, content)
    try:
        saved = saved.in_protocol_2(context.accept)
        fields, unreadable = saved.request(context.accept), False
    except Exception:
        fields, unreadable = outline.request_of(saved, context.accept), True
    if "id" not in fields or "task" not in fields:
        return True
    packed = tickets.packed_in(headers.get(HEADER), context.namespace, str(fields["id"]))
    delivered = fields | {"properties": message.properties}
    ticket = Ticket.unpack(packed) if packed else ticket_for(context, delivered)
    attempt = Attempt(
        Delivery(context, ticket, fields, saved.content), context.worker.new_owner(saved)
    )
    # SQS keeps a rejected message for its dead-letter queue, and delivers it again meanwhile.
    run = attempt.load_run() if is_redelivered(delivered) else None
    if state := run and run.step_states.get(ticket.step_key):
        if (state.attempt_number, state.status == records.CLOSED) > (ticket.attempt_number, False):
            return False
        if (state.status, state.nonce) == (records.RETURNABLE, ticket.nonce):
            return True  # Its errbacks have run.
    attempt.note(unreadable=unreadable)
    ending = outcome.failed(NotRegistered(fields["task"]) if isinstance(error, KeyError) else error)
    orphans.end_unstarted(attempt, replace(ending, returnable=True))
    return True
