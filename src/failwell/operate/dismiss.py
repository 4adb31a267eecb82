"""Dismisses a run: it leaves its causes, but keeps its report and can still be resumed."""

from failwell.context import AppContext
from failwell.core.records import NOT_UNDONE, RESTORED, Record, dump
from failwell.core.report import audit, verdict
from failwell.core.report.assemble import assemble
from failwell.errors import FailwellError
from failwell.store.interface import Change


def dismiss(context: AppContext, record: Record) -> None:
    """The run must have ended."""
    note = dump({"at": record.now, "ended": audit.ended_at(record)})
    fields = {"dismissed": note, **audit.fields_for(record, dismiss="")}
    _write(context, record, Change(causes={}, fields=fields), "dismissed")


def restore(context: AppContext, record: Record) -> None:
    """Gives a dismissed run its causes back. That is no news, so it raises no alert."""
    found = verdict.causes(assemble(record).current, record.get(NOT_UNDONE))
    causes = {name: dump(cause) for name, cause in found.items()}
    note = dump({"version": record.version + 1, "ended": audit.ended_at(record)})
    fields = {"dismissed": None, RESTORED: note, **audit.fields_for(record, restore="")}
    _write(context, record, Change(causes=causes, fields=fields), "restored")


def _write(context: AppContext, record: Record, change: Change, past: str) -> None:
    if context.store.update(record.head.id, change, record.version) is None:
        raise FailwellError(
            f"Run {record.head.id} was not {past}: it changed just now. Look at it again."
        )
