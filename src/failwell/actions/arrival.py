"""Gives a message that has no ticket its place: the run that expects it, or a run of its own."""

from typing import Any

from failwell.actions.site import Site
from failwell.journal.store import Store, key
from failwell.model import canvas, records
from failwell.model import ticket as tickets
from failwell.model.ticket import Ticket, fresh


def ticket_for(site: Site, request: dict[str, Any]) -> Ticket:
    step_id = str(request["id"])
    flags = tickets.PLAN + tickets.FOREIGN
    redelivered = bool((request.get("delivery_info") or {}).get("redelivered"))
    if site.journal and (redelivered or request.get("parent_id") or request.get("retries")):
        if known := site.journal.ask(lambda store: _expected(store, step_id, flags, redelivered)):
            return known
    group = _outermost_group(request)
    if group is None:
        return Ticket(tickets.run_id(), fresh(), 0, fresh(4), flags=flags)
    # Nobody has said how many members there are, but they all name the same group.
    run = tickets.run_id(site.namespace, group)
    position = index if isinstance(index := request.get("group_index"), int) else 0
    return Ticket(run, fresh(), 0, fresh(4), flags=flags + tickets.LOOSE, position=position)


def _expected(store: Store, step_id: str, flags: str, redelivered: bool) -> Ticket | None:
    """A redelivery of a message that had no ticket, or a step sent by a worker without failwell."""
    for run in store.find(key(step_id)):
        record = store.load(run)
        if record is None:
            continue
        own = [name for name in record.tokens if record.row(name).get("id") == step_id]
        for name in own:
            token = record.tokens[name]
            ran = token.status in records.BUSY or record.row(name).get("state") == "lost"
            if redelivered if ran else token.open:
                return Ticket(run, name, token.turn, token.nonce, flags=flags)
        if record.head.state == "running":
            return Ticket(run, fresh(), 0, fresh(4), flags=flags + tickets.LOOSE)
    return None


def _outermost_group(request: dict[str, Any]) -> str | None:
    if request["task"] == canvas.UNLOCK:
        group, body = request["args"][:2]
        walk, own = canvas.Walk(), canvas.seat_of(group, None, body)
    else:
        walk = canvas.following(request["id"], request)
        own = canvas.seat_of(request.get("group"), None, request.get("chord"))
    found = [request.get("group"), *(leaf.options.get("group_id") for leaf in walk.leaves[-1:])]
    # A group that this message will send itself is no sign of siblings.
    found = [group for group in found if group not in walk.groups]
    for seat, body_walk in canvas.chords_around(walk, own):
        last = [leaf.options.get("group_id") for leaf in body_walk.leaves[-1:]]
        found += [seat.group, *(group for group in last if group not in body_walk.groups)]
    return next((str(group) for group in reversed(found) if group), None)


def may_be_a_copy(request: dict[str, Any]) -> bool:
    """An exchange may put one message on several queues, as a broadcast does."""
    route = request.get("delivery_info") or {}
    return bool(route.get("exchange")) and not route.get("redelivered")


def own_run_for_copy(site: Site, ticket: Ticket, request: dict[str, Any]) -> Ticket | None:
    """For a refused claim. Every copy of a broadcast must run, so all but the first start a run."""
    if site.journal is None or not may_be_a_copy(request):
        return None
    record = site.journal.ask(lambda store: store.load(ticket.run))
    token = record.tokens.get(ticket.token) if record else None
    if record is None or token is None or record.cancelled:
        return None
    first = record.get(records.row_name(ticket.token, ticket.turn))
    if not first.get("start") or (token.turn == ticket.turn and token.nonce != ticket.nonce):
        return None
    flags = tickets.PLAN + (tickets.OWN_REPR if tickets.OWN_REPR in ticket.flags else "")
    return Ticket(tickets.run_id(), fresh(), 0, fresh(4), flags=flags, parent=ticket.run)
