"""A token's transitions. ``lua/`` has the same rules for Redis; one contract suite tests both."""

from typing import Literal

from failwell.core.records import (
    BUSY,
    CLOSED,
    ENDING,
    HELD,
    QUEUED,
    RETURNABLE,
    WAITING,
    StepState,
    worker_of,
)
from failwell.store.interface import CRASHED, OVERTAKEN, RELEASED, RETRIED, Claim, Close


def claimed(
    step_state: StepState | None, claim: Claim, fenced: bool
) -> tuple[bool, StepState | None]:
    """Whether the step may run, and its new token if that changes."""
    same = step_state if step_state and step_state.attempt_number == claim.attempt_number else None
    if same and same.owner == claim.owner and same.status != WAITING:
        return same.status in BUSY, None
    if (
        fenced
        or (step_state and step_state.attempt_number > claim.attempt_number)
        or (same and same.status == CLOSED)
    ):
        return False, None
    deaths = same.deaths if same else ""
    if same and same.status in BUSY and same.owner != claim.take_from:
        if claim.waiting:
            return True, None
        if not claim.redeliverable or same.nonce != claim.nonce:
            return False, None
        deaths = f"{deaths} {worker_of(same.owner)}".strip()
    status = WAITING if claim.waiting else HELD
    return True, StepState(claim.attempt_number, status, claim.owner, claim.nonce, deaths)


def starts_run(claim: Claim) -> bool:
    """Whether no other step came before this one."""
    return claim.sender.partition(":")[0] in ("", claim.step_key)


def begun_ending(
    step_state: StepState | None, attempt_number: int, owner: str, take_from: str | None
) -> StepState | None:
    """The token as its new holder's, or ``None`` if the attempt is somebody else's to end."""
    if step_state is None or step_state.attempt_number < attempt_number:
        return StepState(attempt_number, ENDING, owner)
    if step_state.attempt_number > attempt_number or step_state.status == CLOSED:
        return None
    if step_state.status == RETURNABLE and take_from is not None:
        return None
    if step_state.status in BUSY and step_state.owner not in (owner, take_from):
        # Of two live deliveries of one message, the first to finish wins.
        if step_state.status == ENDING or take_from is not None:
            return None
    return step_state._replace(status=ENDING, owner=owner)


Closing = Literal["new", "old", "repeat", "late"]


def closed(
    step_state: StepState | None, close: Close, fenced: bool
) -> tuple[Closing, StepState | None]:
    """``old`` is an attempt that a later turn has overtaken, ``late`` one that another ended."""
    if close.status == OVERTAKEN:
        return "late", None
    releasing = close.status in (RELEASED, CRASHED)
    if step_state and step_state.attempt_number > close.attempt_number:
        return ("late" if fenced else "old"), None
    same = (
        step_state
        if step_state and step_state.attempt_number == close.attempt_number
        else StepState(close.attempt_number)
    )
    mine = same.owner == close.owner
    if mine and (not same.open or (releasing and same.status == QUEUED)):
        return "repeat", None
    if not mine and same.owner and releasing:
        return "repeat", None
    if not mine and same.status in (CLOSED, ENDING):
        return "late", None
    if close.status == RETRIED:
        return "new", StepState(close.attempt_number + 1)
    deaths = f"{same.deaths} !".strip() if close.status == CRASHED else same.deaths
    status = QUEUED if releasing else close.status
    return "new", StepState(close.attempt_number, status, close.owner, same.nonce, deaths)
