"""The edits that most steps make, as arguments of ``lua/swap.lua``, which needs no JSON.

Such an edit swaps one step's state and record in a running run, and leaves a step open. It takes
the step into a worker's hands and saves a blob; or it lets go of both, counts, and opens at most
one child, with its blob.
"""

from failwell.core.records import FENCE, MESSAGE, STEP, StepState, attempt_field, worker_of
from failwell.core.step import Claim, Close, Edit, View
from failwell.store.redis import tombstones
from failwell.store.redis.calls import SEP

#: In bytes. A blob is counted only by the run's next write, so a larger one does not go this way.
_LARGEST_BLOB = 256 * 1024
QUEUED = StepState().pack()

#: Celery's result of a step: its key, its value, and its lifetime in seconds.
Result = tuple[bytes, bytes, int]


def expiry(result: Result) -> tuple[str, ...]:
    return ("EX", str(result[2])) if result[2] else ()


def arguments(
    prefix: str, event: Claim | Close, guess: View, edit: Edit, result: Result | None
) -> tuple[list[bytes], int] | None:
    """KEYS and ARGV, and how many are keys. ``None`` for an edit of any other form."""
    if edit.state or edit.ids or edit.tags or edit.new_fields or edit.finish_by_at_least:
        return None
    if not len(edit.step_states) == len(edit.fields) == len(edit.blobs) == 1:
        return None
    [(step_key, new)], [(field, record)] = edit.step_states.items(), edit.fields.items()
    [(blob_name, blob)] = edit.blobs.items()
    run, name, worker_id = event.run, STEP + step_key, worker_of(event.owner)
    keys = ["format", f"run:{run}", f"saved:{run}", "usage", f"held:{worker_id}"]
    expected = guess.entries[name]
    if isinstance(event, Claim):
        if not (new.busy and expected == QUEUED and blob and len(blob) <= _LARGEST_BLOB):
            return None
        fence = FENCE + event.sender
        shard, mark = tombstones.place(run, step_key)
        fence_shard, fence_mark = tombstones.place(run, fence)
        keys += ("leases", shard, fence_shard)
        rest = [b"take", blob, b"%d" % edit.lease, worker_id.encode(), mark, fence_mark]
    else:
        # The script refuses the run's last step, which a sure one with no child may well be.
        likely_last = not (edit.children or event.unsure)
        if likely_last or blob or not edit.count or len(event.children) > 1:
            return None
        if expected.split("|")[2] != event.owner:
            return None
        fence = f"{FENCE}{step_key}:{event.attempt_number}"
        keys.append("counters")
        texts, message = ["close", edit.count, "", "", "", "", ""], b""
        for child, its_record in event.children.items():
            entries = (STEP + child, QUEUED, attempt_field(child, 0), its_record)
            texts = ["open", edit.count, *entries, MESSAGE + child]
            message = (edit.child_messages or {}).get(child, b"")
        rest = [*map(str.encode, texts), message]
    parts = [(prefix + key).encode() for key in keys]
    if result:
        parts.append(result[0])
        rest += (result[1], *map(str.encode, expiry(result)))
    swap = (name, expected, new.pack(), field, record or "", fence, str(edit.opened))
    values = map(str.encode, (*swap, f"{run}{SEP}{step_key}", blob_name))
    return [*parts, *values, *rest], len(parts)
