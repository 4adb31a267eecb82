"""Tells which step a message is: one that the journal expects, or the first of a run."""

from typing import Any

from failwell.context import AppContext
from failwell.core import canvas, records
from failwell.core import ticket as tickets
from failwell.core.ticket import Ticket, digest, fresh
from failwell.retention import tombstones
from failwell.store.interface import Store, key

_UNTICKETED = tickets.PLAN + tickets.FOREIGN + tickets.REUSED


def is_redelivered(request: dict[str, Any]) -> bool:
    return bool((request.get("delivery_info") or {}).get("redelivered"))


def ticket_for(context: AppContext, request: dict[str, Any]) -> Ticket:
    """For a message that has none."""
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


def _expected(store: Store, request: dict[str, Any]) -> Ticket | None:
    """A redelivery of a message that had no ticket, or a step sent by a worker without failwell."""
    step_id = str(request["id"])
    for run in store.find(key(step_id)):
        record = store.load(run)
        if record is None:
            continue
        for name, step_state in record.step_states.items():
            row = record.row(name)
            if row.get("id") == step_id and _stands_for(request, step_state, row):
                return Ticket(
                    run, name, step_state.attempt_number, step_state.nonce, flags=_UNTICKETED
                )
        if record.head.state == "running":
            return Ticket(run, fresh(), 0, fresh(4), flags=_UNTICKETED + tickets.UNTRACKED)
    return None


def _stands_for(request: dict[str, Any], step_state: records.StepState, row: records.Row) -> bool:
    """The same id is no proof: of two messages that share a token, one is dropped."""
    if is_redelivered(request) and step_state.owner:
        return step_state.open or row.get("state") == "lost"
    replaces_it = int(request.get("replaced_task_nesting") or 0) > row.get("depth", 0)
    return replaces_it and step_state.status == records.QUEUED


def _outermost_group(request: dict[str, Any]) -> str | None:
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


def ticket_of_copy(
    context: AppContext, ticket: Ticket, queue: str, redelivered: bool
) -> Ticket | None:
    """For a refused claim of a message that an exchange may have put on several queues.

    Each queue's copy must run, once, so all but the first start a run of their own.
    """
    assert context.journal is not None
    if context.journal.ask(lambda store: _is_a_copy(store, ticket, queue, redelivered)) is False:
        return None
    seed = (ticket.run, ticket.key, queue)
    flags = tickets.PLAN + (tickets.OWN_REPR if tickets.OWN_REPR in ticket.flags else "")
    return Ticket(tickets.run_id(*seed), digest(*seed), 0, ticket.nonce, "", flags, ticket.run)


def _is_a_copy(store: Store, ticket: Ticket, queue: str, redelivered: bool) -> bool:
    record = store.load(ticket.run)
    if record and (record.cancelled or records.FENCE + ticket.sender in record.fields):
        return False
    if record is None or ticket.step_key not in record.step_states:
        return tombstones.is_another_queues_copy(store, ticket, queue, redelivered)
    first = record.get(records.attempt_field(ticket.step_key, ticket.attempt_number))
    # An older worker does not say which queue its copy came from.
    return bool(first.get("start")) and first.get("queue", queue if redelivered else "") != queue
