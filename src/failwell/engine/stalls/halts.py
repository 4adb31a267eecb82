"""How the steps of a halted run end: as cancelled, or with the error that the run was given."""

from dataclasses import replace

from failwell.context import AppContext
from failwell.core import outcome, records
from failwell.core.exceptions import flatten
from failwell.core.outcome import Ending
from failwell.core.payloads import SavedEnding
from failwell.core.redaction.redact import Redactor
from failwell.engine.containment import Contained


def encode(context: AppContext, error: Exception) -> bytes:
    ending = outcome.failed(error)
    saved = SavedEnding(
        step=ending.step_state,
        state=ending.celery_state,
        traceback=None,
        store_own=True,
        returnable=False,
        error=flatten(error, Redactor(), context.app.backend.plain_exception),
    )
    return context.payloads.encode_ending(saved)


def ending_of(context: AppContext, run: str) -> Ending:
    with Contained("read why it was halted, for", "run", run):
        journal = context.journal
        found = journal and journal.ask(lambda store: store.blobs(run, [records.HALT]))
        if found:
            saved = context.payloads.decode_ending(found[records.HALT])
            error = context.app.backend.exception_to_python(saved["error"])
            return replace(outcome.failed(error), allowable=False)
    return outcome.run_cancelled()
