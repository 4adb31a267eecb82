"""Finds the run, cause, step or task that somebody means by what they typed."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from failwell.context import AppContext
from failwell.core.causes import Error, cause_id
from failwell.core.records import Record
from failwell.core.redaction.redact import one_line, shorten
from failwell.core.report.assemble import assemble
from failwell.core.report.run import Run
from failwell.engine import finding
from failwell.engine.resume.corrections import steps_named
from failwell.errors import FailwellError, UnknownRun
from failwell.operate import browse
from failwell.operate.browse import Cause
from failwell.retention import keys
from failwell.store.interface import CAUSE, TASK, key

#: Runs with more failed items than this are slow to read.
_MOST_ITEMS = 5000
_CAUSE_ID = re.compile("[0-9a-f]{1,12}")
#: Shorter than the ids in a listing.
_SHORT_NUMBER = re.compile("[0-9]{1,7}")


class NoMatch(FailwellError, LookupError):
    """No cause or step has this id."""


class Ambiguous(FailwellError, LookupError):
    """What was typed fits several things."""

    def __init__(self, typed: str, what: str, matches: Sequence[str]) -> None:
        self.matches = sorted(matches)
        some = ", ".join(self.matches[:3]) + (" and others" if len(matches) > 3 else "")
        super().__init__(f"{_shown(typed)} fits more than one {what}: {some}. Type more of it.")


def _shown(typed: str) -> str:
    return repr(shorten(one_line(typed.strip()), 80))


def _tidy(typed: str) -> str:
    return typed.strip().strip("\"'").lower()


def _by_prefix(typed: str, ids: Collection[str], what: str) -> str | None:
    start = _tidy(typed)
    exact = [one for one in ids if one.lower() == start]
    matches = exact or [one for one in ids if start and one.lower().startswith(start)]
    if len(matches) > 1:
        raise Ambiguous(typed, what, matches)
    return matches[0] if matches else None


def run_id(context: AppContext, typed: str) -> str:
    """From the id of a run, a step or a group, or from the start of one."""
    if not _tidy(typed):
        raise UnknownRun("The id is empty. Give the id of a run or of one of its tasks.")
    if record := finding.find(context.store, typed):
        return record.head.id
    for start in () if _reads_as_key(context, typed) else finding.ids_of(typed):
        found = context.store.find(start, prefix=True)
        if len(found) > 1:
            raise Ambiguous(typed, "run", found)
        if found:
            return found[0]
    raise finding.unknown(context, typed)


def _reads_as_key(context: AppContext, typed: str) -> bool:
    """Order 1234 may have no run, and must not find one whose id happens to start so."""
    return bool(_SHORT_NUMBER.fullmatch(_tidy(typed)) or keys.run_of(context.store, typed.strip()))


def record(context: AppContext, typed: str) -> Record:
    return finding.require(context, run_id(context, typed))


def cause(context: AppContext, typed: str) -> Cause:
    known = {one.id: one for one in browse.causes(context)}
    if found := _by_prefix(typed, known, "cause"):
        return known[found]
    raise NoMatch(
        f"No open cause has the id {_shown(typed)}. A cause goes away once its runs have been "
        "resumed successfully or dismissed; the list of causes has the open ones."
    )


def is_whole_cause_id(typed: str) -> bool:
    return len(typed) == 12 and bool(_CAUSE_ID.fullmatch(typed.lower()))


def whole_cause_id(context: AppContext, typed: str) -> str:
    """Spares a SQL journal the count of every cause when the id is whole already."""
    whole = _tidy(typed)
    return (
        whole if context.store.tagged([key(CAUSE + whole)], limit=1) else cause(context, typed).id
    )


def run_or_cause(context: AppContext, typed: str) -> str | Cause:
    """A run's id, or a cause. The start of a cause's id is never taken for some run's."""
    if found := _tidy(typed) and finding.find(context.store, typed):
        return found.head.id
    if not _CAUSE_ID.fullmatch(_tidy(typed)):
        return run_id(context, typed)
    try:
        meant = cause(context, typed)
    except NoMatch:
        return run_id(context, typed)
    runs = [] if meant.id == _tidy(typed) else context.store.find(_tidy(typed), prefix=True)
    if runs:
        raise Ambiguous(typed, "cause or run", [meant.id, *runs])
    return meant


def example(context: AppContext, of: Cause, preferred: str = "") -> Record | None:
    """The cause's latest run, and if possible one that is not being resumed."""
    if preferred and (found := context.store.load(key(preferred))) and CAUSE + of.id in found.tags:
        return found
    latest = browse.runs(context, browse.Filter(cause=of.id), limit=10)
    for run in sorted(latest, key=lambda run: run.state == "running"):
        if found := context.store.load(run.id):
            return found
    return None


class Items(NamedTuple):
    number: int
    #: All the cause's runs were counted.
    whole: bool


def failed_items(context: AppContext, of: Cause, runs: int) -> Items:
    """Those of a loop's cause. It reads the latest ``runs``, and counts one for each other."""
    number, left = 0, of.runs
    for head in context.store.tagged([CAUSE + of.id], limit=runs):
        if number < _MOST_ITEMS and (found := context.store.load(head.id)):
            steps = (step for step in assemble(found).run.steps if step.task == of.task)
            errors = Counter(item.error for step in steps for item in step.failed_items)
            own = sum(n for error, n in errors.items() if cause_id("item", of.task, error) == of.id)
            number, left = number + own, left - bool(own)
    return Items(number + max(left, 0), left <= 0)


def step_id(run: Run, typed: str) -> str:
    """Among the steps that went wrong."""
    ids = [step.id for step in run.steps if step.halts]
    if found := _by_prefix(typed, ids, "step"):
        return found
    raise NoMatch(
        f"{_shown(typed)} is not a step that went wrong in run {run.id}. "
        f"Those are: {', '.join(ids[:5]) or 'none'}."
    )


def step_or_task(run: Run, typed: str) -> str:
    """Completes the start of any step's id. A task's name stays as it is."""
    if steps_named(typed, run.steps):
        return typed
    return _by_prefix(typed, [step.id for step in run.steps], "step") or typed


def tasks(context: AppContext) -> set[str]:
    """The app's own, which may never have run, and any other that has ended."""
    own = {name for name in context.app.tasks if not name.startswith("celery.")}
    return own | {task for task, _ in browse.endings(context)}


def task(context: AppContext, typed: str) -> str:
    """A task's full name, from that name in any case or from its last parts."""
    name = typed.strip()
    if context.store.tagged([key(TASK + name)], limit=1):
        return name
    wanted = _tidy(name)
    matches = [one for one in tasks(context) if f".{one.lower()}".endswith(f".{wanted}")]
    matches = [one for one in matches if context.store.tagged([key(TASK + one)], limit=1)]
    if len(matches) > 1:
        raise Ambiguous(typed, "task", matches)
    return matches[0] if matches else name


def error_of(run: Run, of: Cause) -> Error | None:
    """The error by which a run belongs to a cause. A run can have several causes."""
    for step in run.steps:
        for error in (step.error, *(item.error for item in step.failed_items)):
            if error and cause_id(of.kind, step.task, error) == of.id:
                return error
    if run.stalled:
        return run.stalled.error
    return run.cause.error if run.cause else None
