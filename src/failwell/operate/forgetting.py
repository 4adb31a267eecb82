"""Erases a run, and what the actions on many runs have noted of it."""

from failwell.context import AppContext
from failwell.core.records import Record
from failwell.engine.forget import erasing
from failwell.operate.batch import record as batches


def forget(context: AppContext, record: Record) -> None:
    """Raises ``FailwellError``, with nothing changed, if the run has not ended."""
    erasing.check(record)
    # First, since the ids go with the run, and a worker finishes only the rest.
    batches.strike(context.store, record.head.id, context.store.ids(record.head.id))
    erasing.forget(context, record)
