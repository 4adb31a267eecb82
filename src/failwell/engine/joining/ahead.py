"""A chord's member that ran although its chain had been ended, as it can in an outage.

Its chord has counted that ending in its place. After a resume the member is refused, since it has
succeeded, so nothing else would report it.
"""

from celery import states

from failwell.adapters.results import results_in
from failwell.engine import results
from failwell.engine.sending import sending_as
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase


def count_again(refused: Attempt) -> None:
    """For a refused message that stems from a resume: itself, or the members that it leads to."""
    context, backend = refused.context, refused.delivery.backend
    if not (adapter := results_in(backend)).joins_reports:
        return
    leaves = (leaf for leaf in refused.following().leaves if leaf.chord_slot)
    members = [refused.live_request] if refused.chord_slot else []
    members += (results.context_for(context, leaf) for leaf in leaves)
    missing = [
        one
        for one in members
        if not (adapter.report_of(one).ready or adapter.count_is_spent(one.group))
    ]
    if not missing or not (run := refused.load_run()) or run.is_undoing:
        return
    before = (one for one in run.attempts.values() if one.end <= refused.delivery.ticket.resumed)
    done = {one.id for one in before if one.state == "succeeded"}
    for member in missing:
        if member.id in done and (stored := adapter.read(member.id)).succeeded:
            with sending_as(refused), refused.outbox.during(Phase.ONWARD):
                backend.on_chord_part_return(member, states.SUCCESS, stored.value)
