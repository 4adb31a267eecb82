"""Notes a step's failed items before it passes its work on.

If its process then dies before its close, a stored result would make it a whole success.
"""

from typing import cast

from failwell.core import records
from failwell.core.attempts import Loops
from failwell.core.records import Record
from failwell.engine.step.attempt import Attempt
from failwell.store.interface import Change


def note_failed_items(attempt: Attempt) -> None:
    tally = attempt.tally
    if not (attempt.journal and (loops := tally.summary())):
        return
    if tally.checkpoints:
        tally.checkpoints.close()
    fields = {records.PROGRESS + attempt.delivery.ticket.key: records.dump(loops)}
    done = attempt.kept(records.CHECKPOINT)
    if not attempt.update_run(Change(fields={**fields}, blobs={**done})):
        attempt.spool_claim(fields, done)


def recall(attempt: Attempt, run: Record | None) -> None:
    """Takes on what a dead process had noted. ``run`` may have been read before it did."""
    journal, ticket = attempt.journal, attempt.delivery.ticket
    if journal is None or attempt.delivery.is_poll:
        return
    name = records.PROGRESS + ticket.key
    if not (run and name in run.fields):
        # The spool first, since a replay deletes only what the journal has.
        for claim in journal.spool.claims(ticket.run, ticket.step_key):
            if name in claim.fields:
                attempt.note(loops=records.loops_in(claim.fields[name]))
                for blob in claim.blobs:
                    if blob.startswith(records.CHECKPOINT):
                        attempt.keep(blob, claim.blobs[blob])
                return
        run = journal.ask(lambda store: store.load(ticket.run), probe=True, reads=True)
    if run is None:
        attempt.needs(records.FINISH)  # Which reads them, if there are any.
    elif loops := run.get(name):
        attempt.note(loops=cast(Loops, loops))
