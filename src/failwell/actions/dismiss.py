"""Dismisses a run: it leaves its causes, but keeps its report and can still be resumed."""

from failwell.actions.site import Site
from failwell.errors import FailwellError
from failwell.journal.store import Change
from failwell.model.records import Record, dump


def dismiss(site: Site, record: Record) -> None:
    """The run must have ended."""
    note = dump({"at": record.now, "ended": record.head.updated})
    change = Change(causes={}, fields={"dismissed": note})
    if site.store.update(record.head.id, change, record.version) is None:
        raise FailwellError(
            f"Run {record.head.id} was not dismissed: it changed just now. Look at it again."
        )
