"""Tells which step a message is: one that the journal expects, or the first of a run."""

from failwell.context import AppContext
from failwell.core import canvas, records
from failwell.core import ticket as tickets
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import Request
from failwell.core.message import is_redelivered
from failwell.core.ticket import Ticket, fresh
from failwell.store.interface import Store, key

_UNTICKETED = tickets.PLAN + tickets.FOREIGN + tickets.REUSED


def ticket_for(context: AppContext, request: Request) -> Ticket:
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
