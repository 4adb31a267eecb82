"""The arguments of the quick scripts (``lua/quick.lua``), for the writes that they can serve."""

from failwell.journal.store import Claim, Close, Write
from failwell.model.records import CLOSED, FENCE, MESSAGE

#: In bytes. A message counts towards the budget only once a general script has seen its run.
LARGEST_MESSAGE = 256 * 1024


def for_claim(claim: Claim) -> list[bytes] | None:
    message = claim.blobs.get(MESSAGE + claim.token, b"")
    if claim.waiting or len(claim.blobs) > 1 or not 0 < len(message) <= LARGEST_MESSAGE:
        return None
    args = _args(claim, FENCE + claim.sender, claim.nonce, str(claim.lease))
    return args and [*args, message]


def for_close(close: Close) -> list[bytes] | None:
    if close.status != CLOSED or close.keep_message or close.blobs or not close.count:
        return None
    if len(close.children) == 1:
        [(child, row)] = close.children.items()
        return _args(close, "t:" + child, child, row, close.count)
    # Of the steps that send nothing, only a chord's member is seldom its run's last.
    return _args(close, "", "", "", close.count) if close.unsure and not close.children else None


def _args(write: Write, *more: str) -> list[bytes] | None:
    if write.turn or write.ids or write.tags or write.fields or write.care:
        return None
    return [text.encode() for text in (write.run, write.token, write.holder, write.row, *more)]
