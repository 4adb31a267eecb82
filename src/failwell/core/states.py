"""The closed sets of states, and how the steps' states decide the run's."""

import re
from collections.abc import Iterable
from typing import Final, Literal, get_args

RunState = Literal[
    "running", "succeeded", "partial", "stopped", "cancelled", "failed", "rolled_back"
]
StepStatus = Literal[
    "pending", "running", "succeeded", "stopped", "cancelled", "failed", "lost", "skipped"
]

RUN_STATES: Final[tuple[RunState, ...]] = get_args(RunState)
STEP_STATES: Final[tuple[StepStatus, ...]] = get_args(StepStatus)

#: The step states after which the workflow does not go on, and the run state that each gives.
WENT_WRONG: Final[dict[str, RunState]] = {
    "failed": "failed",
    "lost": "failed",
    "cancelled": "cancelled",
    "stopped": "stopped",
}

_WORST_FIRST: Final[tuple[RunState, ...]] = ("failed", "cancelled", "stopped", "partial")
_ROLLED_BACK = "(?i)rolled[ -]*back"


def worst(states: Iterable[RunState]) -> RunState:
    seen = set(states)
    return next((state for state in _WORST_FIRST if state in seen), "succeeded")


def names_in(text: str) -> list[str]:
    """Of states that were typed as one text."""
    return re.sub(_ROLLED_BACK, "rolled_back", text).replace(",", " ").split()


def run_state(text: object) -> RunState:
    """A run state as somebody typed it."""
    name = str(text).strip().lower().replace("canceled", "cancelled")
    name = re.sub(_ROLLED_BACK, "rolled_back", name)
    for state in RUN_STATES:
        if state == name:
            return state
    raise ValueError(f"{text!r} is not a run state. Use one of: {', '.join(RUN_STATES)}.")
