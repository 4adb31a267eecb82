"""What an attempt's loops have done, for its record in the journal."""

from collections import Counter
from collections.abc import Callable
from typing import Protocol

from failwell.core.attempts import Loops
from failwell.core.causes import Error
from failwell.core.payloads import ItemKey

#: This many failed items keep their own error. Later ones share the first of their cause.
FULL_ERRORS = 100


class CheckpointStore(Protocol):
    def done_before(self, loop: str) -> Counter[ItemKey]: ...
    def add(self, loop: str, key: ItemKey) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class Tally:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        #: Each failed item's key, and the place of its error in ``errors``.
        self.failed: list[tuple[str, int]] = []
        self.errors: list[Error] = []
        self.first_of: dict[object, int] = {}
        #: An item failed in a loop that has no checkpoints.
        self._uncheckpointed = False
        #: How often each place in the code has started a loop.
        self._starts: dict[str, int] = {}
        self.checkpoints: CheckpointStore | None = None
        #: Ends the loops that are still open when the attempt ends.
        self.open_loops: list[Callable[[], None]] = []

    @property
    def resumable(self) -> bool:
        return bool(self.failed) and not self._uncheckpointed

    def name_loop(self, place: str) -> str:
        self._starts[place] = self._starts.get(place, 0) + 1
        return f"{place}.{self._starts[place]}"

    def open_checkpoints(self, make: Callable[[], CheckpointStore]) -> CheckpointStore:
        """An attempt's loops share them."""
        self.checkpoints = self.checkpoints or make()
        return self.checkpoints

    def add_counts(self, counts: dict[str, int]) -> None:
        self.counts = {name: self.counts.get(name, 0) + count for name, count in counts.items()}

    def add_failure(
        self, label: str, cause: object, describe: Callable[[], Error], checkpointed: bool
    ) -> None:
        self._uncheckpointed = self._uncheckpointed or not checkpointed
        known = self.first_of.get(cause)
        if known is None or len(self.errors) < FULL_ERRORS:
            known = len(self.errors)
            self.errors.append(describe())
            self.first_of.setdefault(cause, known)
        self.failed.append((label, known))

    def wind_up(self) -> None:
        while self.open_loops:
            self.open_loops.pop()()
        if self.checkpoints:
            self.checkpoints.close()

    def summary(self) -> Loops | None:
        if not self.counts:
            return None
        return {
            "counts": self.counts,
            "failed": self.failed,
            "errors": [vars(error) for error in self.errors],
            "checkpoint": not self._uncheckpointed,
        }
