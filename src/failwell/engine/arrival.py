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
from failwell.core.message import Message, is_redelivered
from failwell.core.ticket import HEADER, Ticket, fresh
from failwell.engine.step import orphans
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.conclusion import conclude
from failwell.engine.step.delivery import Delivery
from failwell.store.interface import Store, key

_UNTICKETED = tickets.PLAN + tickets.FOREIGN + tickets.REUSED


def ticket_for(context: AppContext, request: Request) -> Ticket:
    """For a message that has none: a step that the journal expects, or the first of a run."""
    may_be_known = is_redelivered(request) or request.get("parent_id") or request.get("retries")
    if context.journal and may_be_known:
        if known := context.journal.ask(lambda store: _expected(store, request)):
            return known
    group = _outermost_group(request)
    if group is None:
        return Ticket(tickets.run_id(), fresh(), 0, fresh(4), flags=_UNTICKETED)
    # Nobody has said how many members there are, but they all name the same group.
    run = tickets.run_id(context.namespace, group)
    position = index if isinstance(index := request.get("group_index"), int) else 0
    return Ticket(
        run, fresh(), 0, fresh(4), flags=_UNTICKETED + tickets.UNTRACKED, position=position
    )


def _expected(store: Store, request: Request) -> Ticket | None:
    """A redelivery of a message that had no ticket, or a step sent by a worker without failwell."""
    step_id = str(request["id"])
    for run in store.find(key(step_id)):
        record = store.load(run)
        if record is None:
            continue
        for name, step_state in record.step_states.items():
            attempt = record.latest(name)
            if attempt.id == step_id and _stands_for(request, step_state, attempt):
                return Ticket(
                    run, name, step_state.attempt_number, step_state.nonce, flags=_UNTICKETED
                )
        if record.head.state == "running":
            return Ticket(run, fresh(), 0, fresh(4), flags=_UNTICKETED + tickets.UNTRACKED)
    return None


def _stands_for(request: Request, step_state: records.StepState, attempt: AttemptRecord) -> bool:
    """The same id is no proof: of two messages that share a step key, one is dropped."""
    if is_redelivered(request) and step_state.owner:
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


def end_undeliverable(context: AppContext, message: Any, error: Exception) -> None:
    """The worker has thrown a message away: its task is unknown here, or it cannot be read."""
    headers = message.headers or {}
    content = (message.content_type, message.content_encoding, message.body)
    saved = Message.of(headers, message.properties or {}, message.delivery_info or {}, content)
    try:
        saved = saved.in_protocol_2(context.accept)
        fields, unreadable = saved.request(context.accept), False
    except Exception:
        fields, unreadable = outline.request_of(saved, context.accept), True
    if "id" not in fields or "task" not in fields:
        return
    packed = tickets.packed_in(headers.get(HEADER), context.namespace, str(fields["id"]))
    ticket = Ticket.unpack(packed) if packed else ticket_for(context, fields)
    attempt = Attempt(
        Delivery(context, ticket, fields, saved.content), context.worker.new_owner(saved)
    )
    attempt.note(unreadable=unreadable)
    ending = outcome.failed(NotRegistered(fields["task"]) if isinstance(error, KeyError) else error)
    orphans.end_unstarted(attempt, replace(ending, returnable=True))
