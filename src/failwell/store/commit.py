"""How every store changes a run: guess, decide, commit, and on a conflict decide again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from failwell.core import step
from failwell.core.step import BeginEnding, Decision, Edit, Event, RunView, Update, View
from failwell.store.interface import Change, Claim, Close, Updated, Verdict


class Committed(NamedTuple):
    run: RunView
    #: As in ``Updated``.
    opened_causes: Sequence[str] = ()
    full: bool = False


class Transaction(Protocol):
    """A store's side of one event."""

    def guess(self) -> View | None:
        """What a healthy step would find. A wrong guess costs a round trip, and nothing else."""

    def read(self) -> View: ...

    def commit(self, view: View, edit: Edit) -> Committed | View:
        """Makes the edit if the view still holds. If not, it returns the true one."""


Settled = tuple[Decision, Committed]


def settle(transaction: Transaction, event: Event) -> Settled:
    guess = transaction.guess()
    view = guess or transaction.read()
    while True:
        decision = step.decide(view, event)
        if decision.edit:
            outcome = transaction.commit(view, decision.edit)
        else:
            outcome = transaction.read() if view is guess else Committed(view.run)
        if isinstance(outcome, Committed):
            return decision, outcome
        view = outcome


def must_finish(settled: Settled) -> bool:
    decision, committed = settled
    return decision.granted and step.caller_must_finish(committed.run)


class RunWriter(ABC):
    """The methods of ``Store`` that change one run."""

    @abstractmethod
    def _settle(self, event: Event) -> Settled: ...

    def _verdict(self, event: Event) -> Verdict:
        decision, committed = self._settle(event)
        return Verdict(decision.granted, committed.run.cancelled, *decision[2:])

    def claim(self, claim: Claim) -> Verdict:
        return self._verdict(claim)

    def begin_ending(
        self,
        run: str,
        step_key: str,
        attempt_number: int,
        owner: str,
        lease: int,
        take_from: str | None = None,
        fence: bool = True,
    ) -> Verdict:
        event = BeginEnding(run, step_key, attempt_number, owner, lease, take_from, fence)
        return self._verdict(event)

    def close(self, close: Close) -> bool:
        return must_finish(self._settle(close))

    def update(self, run: str, change: Change, version: int | None = None) -> Updated | None:
        decision, (after, opened, full) = self._settle(Update(run, change, version))
        return Updated(after.version, sorted(opened), full) if decision.granted else None
