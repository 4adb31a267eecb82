"""Which step fails a chord, when whoever ends a dead member is in the join beside a live one.

The right belongs to the step, not to its process: if that dies, whoever ends the step has it.
"""

from failwell.core import records
from failwell.core.records import Record
from failwell.core.ticket import digest
from failwell.engine.containment import Contained
from failwell.engine.step.attempt import Attempt
from failwell.store.interface import Change, Store

_TRIES = 10


def _field(run: Record, group: str) -> str:
    return f"{records.TELLER}{digest(group)}:{run.get(records.RESUMED).get('at', 0)}"


def teller(run: Record, group: str) -> str:
    """The key of the step that has won the right since the last resume; empty if none has."""
    return str(run.get(_field(run, group)).get("step", ""))


def is_left_to_another(attempt: Attempt, group: str) -> bool:
    """Tries to win the right. False in doubt, since a missed errback is worse than a second."""
    own = attempt.delivery.ticket

    def winner(store: Store) -> str:
        for _ in range(_TRIES):
            if (run := store.load(own.run)) is None:
                break
            if found := teller(run, group):
                return found
            change = Change(fields={_field(run, group): records.dump({"step": own.step_key})})
            if store.update(own.run, change, run.version):
                break
        return own.step_key

    with Contained("settle who fails", "chord", group):
        if attempt.journal and not attempt.delivery.is_poll:
            return (attempt.journal.ask(winner) or own.step_key) != own.step_key
    return False
