"""The journal on PostgreSQL or SQLite: the operations on one run."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from failwell.core import records, step
from failwell.core.records import FENCE, Record, StepState, attempt_field, dump
from failwell.store.interface import DISMISSED, Change, Claim, Close, Updated, Verdict
from failwell.store.sql.edit import Contended, Edit, View, read
from failwell.store.sql.pruning import SqlPruning
from failwell.store.sql.queries import record_of
from failwell.store.sql.session import Session
from failwell.store.sql.statements import BLOB, BURIED, STEP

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
        claimed_step, when, view = claimed
        age = int((time.monotonic() - when) * 1000)
        if (
            claimed_step != (close.run, f"{close.step_key}:{close.attempt_number}", close.owner)
            or age > FRESH
        ):
            return None
        if len(close.children) != 1:
            return None
        return view._replace(now=view.now + age, assumed=STEP + next(iter(close.children)))

    def claim(self, claim: Claim) -> Verdict:
        def work(edit: Edit) -> Verdict:
            old = edit.token_or_tombstone(claim.step_key)
            pruned = edit.has(BURIED + fence) and not edit.has(STEP + claim.step_key)
            granted, step_key = step.claimed(old, claim, edit.has(fence) or pruned)
            unplanned = bool(step_key and not edit.exists and claim.sender and not claim.tags)
            if step_key:
                edit.set_step(claim.step_key, step_key, claim.lease)
                edit.put(attempt_field(claim.step_key, claim.attempt_number), claim.row)
                edit.head["task"] = edit.head["task"] or claim.task
                edit.apply(claim, step.starts_run(claim))
                edit.save()
                if not edit.locked and edit.head["open"] == 1:
                    claimed_step = (
                        claim.run,
                        f"{claim.step_key}:{claim.attempt_number}",
                        claim.owner,
                    )
                    self._claimed = (
                        claimed_step,
                        time.monotonic(),
                        edit.saved_view(STEP + claim.step_key),
                    )
            elif granted and old and old.owner == claim.owner and claim.tags and not edit.tags:
                edit.apply(claim)
                edit.save(active=False)
            verdict = edit.verdict(granted, (step_key or old) if granted else None)
            return verdict._replace(unplanned=unplanned)

        fence = FENCE + claim.sender
        names = [
            STEP + claim.step_key,
            BURIED + claim.step_key,
            fence,
            BURIED + fence,
            *claim.fields,
        ]
        return self._edit(claim.run, names, claim.ids, work)

    def begin_ending(
        self,
        run: str,
        step_key: str,
        attempt_number: int,
        owner: str,
        lease: int,
        take_from: str | None = None,
        fence: bool = True,
    ) -> Verdict:
        def work(edit: Edit) -> Verdict:
            if new := step.begun_ending(
                edit.token_or_tombstone(step_key), attempt_number, owner, take_from
            ):
                edit.set_step(step_key, new, lease)
                if take_from is not None and fence:
                    edit.put(f"{FENCE}{step_key}:{attempt_number}", owner)
                edit.keep_running(lease)
                edit.save()
            return edit.verdict(new is not None, new)

        return self._edit(run, [STEP + step_key, BURIED + step_key], [], work)

    def close(self, close: Close) -> bool:
        attempt = f"{close.step_key}:{close.attempt_number}"

        def work(edit: Edit) -> bool:
            if not edit.has(STEP + close.step_key):
                if (
                    pruned := edit.token_or_tombstone(close.step_key)
                ) and pruned.attempt_number >= close.attempt_number:
                    return False
            fenced = edit.stored.get(FENCE + attempt) not in (None, close.owner)
            closing, step_key = step.closed(edit.step_key(close.step_key), close, fenced)
            if closing == "late":
                if edit.exists:
                    edit.put(records.LATE + attempt, "{}")
                    edit.save(active=False)
                return False
            if closing != "repeat":
                _close(edit, close, step_key)
            head = edit.head
            return not head["open"] and head["state"] == "running" and head["care"] < records.SWEEP

        step_states = [STEP + name for name in (close.step_key, *close.children)]
        names = [*step_states, BURIED + close.step_key, FENCE + attempt, *close.fields]
        return self._edit(close.run, names, close.ids, work, self._as_claimed(close))

    def update(self, run: str, change: Change, version: int | None = None) -> Updated | None:
        def work(edit: Edit) -> Updated | None:
            if not edit.exists or version not in (None, edit.head["version"]):
                return None
            for name, step_key in change.step_states.items():
                edit.set_step(name, step_key, change.lease)
            for name, value in change.fields.items():
                edit.put(name, value)
            for name in change.forget_steps:
                edit.put(STEP + name, None)
            edit.put_blobs(change.blobs)
            given = {
                "summary": change.summary,
                "cancelled": change.cancelled,
                "care": change.finish_by,
            }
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

        return self._edit(run, [STEP + name for name in change.step_states], [], work)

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


def _close(edit: Edit, close: Close, step_state: StepState | None) -> None:
    latest = step_state or edit.step_key(close.step_key) or StepState()
    # An overtaken attempt must not take the slot of one that came 20 turns later.
    if latest.attempt_number - close.attempt_number < records.KEPT_ATTEMPTS:
        edit.put(attempt_field(close.step_key, close.attempt_number), close.row)
    if step_state:
        edit.set_step(close.step_key, step_state)
        if not close.keep_message:
            edit.put_blobs({records.MESSAGE + close.step_key: None})
        if close.count:
            edit.count(close.count)
    for child, row in close.children.items():
        if not edit.has(STEP + child):
            edit.set_step(child, StepState())
            edit.put(attempt_field(child, 0), row)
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
