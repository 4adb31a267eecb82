"""The journal on PostgreSQL or SQLite: the operations on one run."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from failwell.journal import rules
from failwell.journal.sql_edit import Contended, Edit, View, read
from failwell.journal.sql_pruning import SqlPruning
from failwell.journal.sql_queries import record_of
from failwell.journal.sql_session import Session
from failwell.journal.sql_statements import BLOB, BURIED, TOKEN
from failwell.journal.store import DISMISSED, Change, Claim, Close, Updated, Verdict
from failwell.model import records
from failwell.model.records import FENCE, Record, Token, dump, row_name

T = TypeVar("T")

#: How often an edit is tried on PostgreSQL before it locks the run.
UNLOCKED_TRIES = 2
#: In milliseconds: a step that takes longer has seized its token since its claim.
FRESH = 50


class SqlStore(SqlPruning):
    #: The latest claim of a run's only step: its holder, its time, and how it left the run.
    _claimed: tuple[tuple[str, str, str], float, View] | None = None

    def _edit(
        self,
        run: str,
        names: list[str],
        ids: list[str],
        work: Callable[[Edit], T],
        likely: View | None = None,
    ) -> T:
        def once(db: Session, locked: bool, view: View | None = None) -> T:
            view = view or read(db, self.space, run, names, ids)
            return work(Edit(db, self.space, run, view, ids, locked))

        def attempt(db: Session) -> T:
            if likely:
                with suppress(Contended):
                    return once(db, False, likely)
            for _ in range(UNLOCKED_TRIES if self.postgres else 0):
                with suppress(Contended):
                    return once(db, False)
            # Even now another worker may be first to create the run.
            while True:
                with suppress(Contended), db.transaction():
                    if self.postgres:
                        db.ask(db.sql.lock, {"space": self.space, "run": run})
                    return once(db, True)

        return self.link.run(attempt)

    def _as_claimed(self, close: Close) -> View | None:
        """A quick step of a chain mostly finds its run as it left it, which saves a read."""
        claimed, self._claimed = self._claimed, None
        if claimed is None or close.status != records.CLOSED or close.fields or close.ids:
            return None
        step, when, view = claimed
        age = int((time.monotonic() - when) * 1000)
        if step != (close.run, f"{close.token}:{close.turn}", close.holder) or age > FRESH:
            return None
        if len(close.children) != 1:
            return None
        return view._replace(now=view.now + age, assumed=TOKEN + next(iter(close.children)))

    def claim(self, claim: Claim) -> Verdict:
        def work(edit: Edit) -> Verdict:
            old = edit.token_or_tombstone(claim.token)
            pruned = edit.has(BURIED + fence) and not edit.has(TOKEN + claim.token)
            granted, token = rules.claimed(old, claim, edit.has(fence) or pruned)
            unplanned = bool(token and not edit.exists and claim.sender and not claim.tags)
            if token:
                edit.set_token(claim.token, token, claim.lease)
                edit.put(row_name(claim.token, claim.turn), claim.row)
                edit.head["task"] = edit.head["task"] or claim.task
                edit.apply(claim, rules.starts_run(claim))
                edit.save()
                if not edit.locked and edit.head["open"] == 1:
                    step = (claim.run, f"{claim.token}:{claim.turn}", claim.holder)
                    self._claimed = step, time.monotonic(), edit.saved_view(TOKEN + claim.token)
            elif granted and old and old.holder == claim.holder and claim.tags and not edit.tags:
                edit.apply(claim)
                edit.save(active=False)
            verdict = edit.verdict(granted, (token or old) if granted else None)
            return verdict._replace(unplanned=unplanned)

        fence = FENCE + claim.sender
        names = [TOKEN + claim.token, BURIED + claim.token, fence, BURIED + fence, *claim.fields]
        return self._edit(claim.run, names, claim.ids, work)

    def seize(
        self,
        run: str,
        token: str,
        turn: int,
        holder: str,
        lease: int,
        take_from: str | None = None,
        fence: bool = True,
    ) -> Verdict:
        def work(edit: Edit) -> Verdict:
            if new := rules.seized(edit.token_or_tombstone(token), turn, holder, take_from):
                edit.set_token(token, new, lease)
                if take_from is not None and fence:
                    edit.put(f"{FENCE}{token}:{turn}", holder)
                edit.keep_running(lease)
                edit.save()
            return edit.verdict(new is not None, new)

        return self._edit(run, [TOKEN + token, BURIED + token], [], work)

    def close(self, close: Close) -> bool:
        attempt = f"{close.token}:{close.turn}"

        def work(edit: Edit) -> bool:
            if not edit.has(TOKEN + close.token):
                if (pruned := edit.token_or_tombstone(close.token)) and pruned.turn >= close.turn:
                    return False
            fenced = edit.stored.get(FENCE + attempt) not in (None, close.holder)
            closing, token = rules.closed(edit.token(close.token), close, fenced)
            if closing == "late":
                if edit.exists:
                    edit.put(records.LATE + attempt, "{}")
                    edit.save(active=False)
                return False
            if closing != "repeat":
                _close(edit, close, token)
            head = edit.head
            return not head["open"] and head["state"] == "running" and head["care"] < records.SWEEP

        tokens = [TOKEN + name for name in (close.token, *close.children)]
        names = [*tokens, BURIED + close.token, FENCE + attempt, *close.fields]
        return self._edit(close.run, names, close.ids, work, self._as_claimed(close))

    def update(self, run: str, change: Change, version: int | None = None) -> Updated | None:
        def work(edit: Edit) -> Updated | None:
            if not edit.exists or version not in (None, edit.head["version"]):
                return None
            for name, token in change.tokens.items():
                edit.set_token(name, token, change.lease)
            for name, value in change.fields.items():
                edit.put(name, value)
            for name in change.forget_tokens:
                edit.put(TOKEN + name, None)
            edit.put_blobs(change.blobs)
            given = {"summary": change.summary, "cancelled": change.cancelled, "care": change.care}
            edit.head |= {name: value for name, value in given.items() if value is not None}
            opened = [] if change.causes is None else edit.set_causes(change.causes)
            if change.state is not None:
                edit.set_state(change.state)
            if change.fields.get(DISMISSED):
                edit.dismiss()
            if change.forget_ids:
                edit.forget_ids(change.forget_ids)
            if change.due is not None:
                edit.head["due"] = None if change.due < 0 else edit.now + change.due
            edit.save(active=version is not None)
            return Updated(edit.head["version"], opened)

        return self._edit(run, [TOKEN + name for name in change.tokens], [], work)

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


def _close(edit: Edit, close: Close, token: Token | None) -> None:
    latest = token or edit.token(close.token) or Token()
    # An overtaken attempt must not take the slot of one that came 20 turns later.
    if latest.turn - close.turn < records.ATTEMPTS:
        edit.put(row_name(close.token, close.turn), close.row)
    if token:
        edit.set_token(close.token, token)
        if not close.keep_message:
            edit.put_blobs({records.MESSAGE + close.token: None})
        if close.count:
            edit.count(close.count)
    for child, row in close.children.items():
        if not edit.has(TOKEN + child):
            edit.set_token(child, Token())
            edit.put(row_name(child, 0), row)
    edit.apply(close)
    head = edit.head
    if not head["open"]:
        if close.unsure:
            head["care"] = max(head["care"], records.FINISH)
        if head["care"] == records.CLEAN and not head["cancelled"]:
            edit.set_state("succeeded")
            head["due"] = None
        else:
            if head["state"] != "running":
                edit.set_state("running")
            # The sweep finishes the run if the caller cannot.
            head["due"] = edit.now + (500 if head["care"] == records.SWEEP else close.lease // 3)
    edit.save()
