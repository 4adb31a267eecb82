"""Dismisses a run: it leaves its causes, but keeps its report and can still be resumed."""

from failwell.context import AppContext
from failwell.core.records import Record, dump
from failwell.core.report import audit
from failwell.errors import FailwellError
from failwell.store.interface import Change


def dismiss(context: AppContext, record: Record) -> None:
    """The run must have ended."""
    note = dump({"at": record.now, "ended": record.head.updated})
    change = Change(causes={}, fields={"dismissed": note, **audit.fields_for(record, dismiss="")})
    if context.store.update(record.head.id, change, record.version) is None:
        raise FailwellError(
            f"Run {record.head.id} was not dismissed: it changed just now. Look at it again."
        )
