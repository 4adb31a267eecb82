"""A token's transitions. ``lua/`` has the same rules for Redis; one contract suite tests both."""

from typing import Literal

from failwell.journal.store import CRASHED, OVERTAKEN, RELEASED, RETRIED, Claim, Close
from failwell.model.records import (
    BUSY,
    CLOSED,
    ENDING,
    HELD,
    QUEUED,
    RETURNABLE,
    WAITING,
    Token,
    boot_of,
)


def claimed(token: Token | None, claim: Claim, fenced: bool) -> tuple[bool, Token | None]:
    """Whether the step may run, and its new token if that changes."""
    same = token if token and token.turn == claim.turn else None
    if same and same.holder == claim.holder and same.status != WAITING:
        return same.status in BUSY, None
    if fenced or (token and token.turn > claim.turn) or (same and same.status == CLOSED):
        return False, None
    deaths = same.deaths if same else ""
    if same and same.status in BUSY and same.holder != claim.take_from:
        if claim.waiting:
            return True, None
        if not claim.redeliverable or same.nonce != claim.nonce:
            return False, None
        deaths = f"{deaths} {boot_of(same.holder)}".strip()
    status = WAITING if claim.waiting else HELD
    return True, Token(claim.turn, status, claim.holder, claim.nonce, deaths)


def starts_run(claim: Claim) -> bool:
    """Whether no other step came before this one."""
    return claim.sender.partition(":")[0] in ("", claim.token)


def seized(token: Token | None, turn: int, holder: str, take_from: str | None) -> Token | None:
    """The token as its new holder's, or ``None`` if the attempt is somebody else's to end."""
    if token is None or token.turn < turn:
        return Token(turn, ENDING, holder)
    if token.turn > turn or token.status == CLOSED:
        return None
    if token.status == RETURNABLE and take_from is not None:
        return None
    if token.status in BUSY and token.holder not in (holder, take_from):
        # Of two live deliveries of one message, the first to finish wins.
        if token.status == ENDING or take_from is not None:
            return None
    return token._replace(status=ENDING, holder=holder)


Closing = Literal["new", "old", "repeat", "late"]


def closed(token: Token | None, close: Close, fenced: bool) -> tuple[Closing, Token | None]:
    """``old`` is an attempt that a later turn has overtaken, ``late`` one that another ended."""
    if close.status == OVERTAKEN:
        return "late", None
    releasing = close.status in (RELEASED, CRASHED)
    if token and token.turn > close.turn:
        return ("late" if fenced else "old"), None
    same = token if token and token.turn == close.turn else Token(close.turn)
    mine = same.holder == close.holder
    if mine and (not same.open or (releasing and same.status == QUEUED)):
        return "repeat", None
    if not mine and same.holder and releasing:
        return "repeat", None
    if not mine and same.status in (CLOSED, ENDING):
        return "late", None
    if close.status == RETRIED:
        return "new", Token(close.turn + 1)
    deaths = f"{same.deaths} !".strip() if close.status == CRASHED else same.deaths
    status = QUEUED if releasing else close.status
    return "new", Token(close.turn, status, close.holder, same.nonce, deaths)
