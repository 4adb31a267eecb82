"""What an attempt's loops have done, for its row in the journal."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from failwell.core.attempts import Loops
from failwell.core.causes import Error

#: This many failed items keep their own error. Later ones share the first of their cause.
FULL_ERRORS = 100


class Tally:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        #: Each failed item's key, and the place of its error in ``errors``.
        self.failed: list[tuple[str, int]] = []
        self.errors: list[Error] = []
        self.first_of: dict[object, int] = {}
        #: An item failed in a loop that has no checkpoints.
        self.unchecked = False
        #: How often each place in the code has started a loop.
        self.started: Counter[str] | None = None
        self.checkpoints: Any = None
        #: Ends the loops that are still open when the attempt ends.
        self.open_loops: list[Callable[[], None]] = []

    @property
    def resumable(self) -> bool:
        return bool(self.failed) and not self.unchecked

    def add_counts(self, counts: dict[str, int]) -> None:
        self.counts = {name: self.counts.get(name, 0) + count for name, count in counts.items()}

    def add_failure(self, label: str, cause: object, describe: Callable[[], Error]) -> None:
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
            "checkpoint": not self.unchecked,
        }
