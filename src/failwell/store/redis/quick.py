"""The quick scripts (``lua/quick.lua``) and their arguments, for the writes that they can serve."""

from failwell.core.records import CLOSED, FENCE, MESSAGE, PLAN
from failwell.store.interface import Claim, Close, Write

#: In bytes. A later step's message counts towards the budget only if a general script saves it.
LARGEST_MESSAGE = 256 * 1024
#: In steps. Lua takes only so many arguments at once.
LARGEST_PLAN = 20
SEP = "\x1f"


def for_claim(claim: Claim) -> tuple[str, list[bytes]] | None:
    message = claim.blobs.get(MESSAGE + claim.step_key, b"")
    if claim.attempt_number or claim.finish_by or claim.waiting or len(claim.blobs) > 1:
        return None
    if not 0 < len(message) <= LARGEST_MESSAGE:
        return None
    lease = str(claim.lease)
    if not (claim.ids or claim.tags or claim.fields):
        args = _args(claim, FENCE + claim.sender, "task", claim.nonce, lease)
        return "quick_claim", [*args, message]
    plan = claim.fields.get(PLAN + claim.step_key, "")
    if claim.sender or len(claim.fields) > bool(plan) or len(claim.ids) > LARGEST_PLAN:
        return None
    if not claim.task:
        return None
    tags, ids = SEP.join(["", *dict.fromkeys(claim.tags)]), SEP.join([*claim.ids, claim.run])
    return "quick_start", [*_args(claim, claim.nonce, lease, claim.task, tags, ids, plan), message]


def for_close(close: Close) -> list[bytes] | None:
    if close.status != CLOSED or close.keep_message or close.blobs or not close.count:
        return None
    if close.attempt_number or close.finish_by or close.ids or close.tags or close.fields:
        return None
    if not close.children:
        return _args(close, "" if close.unsure else "tags", "blob_size", "", "", close.count)
    if len(close.children) > 1:
        return None
    [(child, row)] = close.children.items()
    return _args(close, "t:" + child, "", child, row, close.count)


def _args(write: Write, *more: str) -> list[bytes]:
    return [text.encode() for text in (write.run, write.step_key, write.owner, write.row, *more)]
