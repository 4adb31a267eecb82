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


class ProgressTeller(Protocol):
    def tick(self) -> None: ...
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
        self._progress: ProgressTeller | None = None
        #: What ends each loop that is still open when the attempt ends, and what gives its counts.
        self.open_loops: dict[Callable[[], None], Callable[[], dict[str, int]]] = {}
        #: The length of its loop, while it has had only one.
        self._total: int | None = None
        self._failed_before: Counter[str] | None = None

    def name_loop(self, place: str) -> str:
        self._starts[place] = self._starts.get(place, 0) + 1
        return f"{place}.{self._starts[place]}"

    def open_checkpoints(self, make: Callable[[], CheckpointStore]) -> CheckpointStore:
        """An attempt's loops share them."""
        self.checkpoints = self.checkpoints or make()
        return self.checkpoints

    def open_progress(self, make: Callable[[], ProgressTeller], size: int | None) -> ProgressTeller:
        self._total = None if self._progress else size
        self._progress = self._progress or make()
        return self._progress

    def so_far(self) -> dict[str, int]:
        """Another thread may ask."""
        counts = Counter(self.counts)
        for of_loop in list(self.open_loops.values()):
            counts.update(of_loop())
        return dict(counts) | ({} if self._total is None else {"total": self._total})

    def failed_before(self, label: str, load: Callable[[], Counter[str]]) -> bool:
        """Items may share a label, so each earlier failure stands for one item only."""
        if self._failed_before is None:
            self._failed_before = load()
        self._failed_before[label] -= 1
        return self._failed_before[label] >= 0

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
            self.open_loops.popitem()[0]()
        if self._progress:
            self._progress.close()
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
