"""The journal on PostgreSQL or SQLite: the operations on one run."""

from collections.abc import Sequence

from failwell.core.records import Record, dump
from failwell.core.step import Event
from failwell.store.commit import RunWriter, Settled, settle
from failwell.store.sql.pruning import SqlPruning
from failwell.store.sql.queries import record_of
from failwell.store.sql.session import Session
from failwell.store.sql.statements import BLOB
from failwell.store.sql.transaction import SqlTransaction, Written


class SqlStore(RunWriter, SqlPruning):
    _last: Written | None = None

    def _settle(self, event: Event) -> Settled:
        def work(db: Session) -> Settled:
            with SqlTransaction(db, self.space, event, self._last) as transaction:
                settled = settle(transaction, event)
            self._last = transaction.written
            return settled

        return self.link.run(work)

    def load(self, run: str) -> Record | None:
        rows = self._ask(self.sql.load, run=run)
        return record_of(rows[0]) if rows else None

    def blobs(self, run: str, names: Sequence[str]) -> dict[str, bytes]:
        if not names:
            return {}
        rows = self._ask(self.sql.blobs, run=run, names=dump([BLOB + name for name in names]))
        return {
            name[len(BLOB) :]: bytes(blob)
            for name, blob in rows
            if isinstance(blob, bytes | memoryview)
        }
