"""The journal on PostgreSQL or SQLite: the operations on one run."""

from collections.abc import Sequence

from failwell.core.records import Record, dump
from failwell.core.step import Event, Swap
from failwell.store.commit import RunWriter, Settled, settle
from failwell.store.sql import memos
from failwell.store.sql.pruning import SqlPruning
from failwell.store.sql.queries import record_of, writing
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

    def memo(self, kind: str, name: str) -> str:
        rows = self._ask(memos.VALUE, kind=kind, name=name)
        return str(rows[0][0] or "") if rows else ""

    def swap_memos(self, swaps: Sequence[Swap]) -> list[bool]:
        def work(db: Session) -> list[bool]:
            with writing(db):
                return memos.swap(db, self.space, swaps)

        return self.link.run(work) if swaps else []

    def due_memos(self, kind: str, limit: int, hold: int) -> dict[str, str]:
        return self.link.run(lambda db: memos.due(db, self.space, kind, limit, hold))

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
