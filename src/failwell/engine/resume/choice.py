"""Decides what a resume would run, and refuses one that cannot work. It changes nothing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kombu.exceptions import ContentDisallowed, EncodeError

from failwell.adapters.results import results_in
from failwell.context import AppContext
from failwell.core import canvas, records
from failwell.core import ticket as tickets
from failwell.core.message import moment
from failwell.core.payloads import MissingKey
from failwell.core.records import Record
from failwell.core.redaction.redact import one_line
from failwell.core.report.assemble import Assembly, assemble
from failwell.core.report.run import Step
from failwell.core.ticket import digest
from failwell.engine.partial import carried
from failwell.engine.resume.corrections import Arguments, Corrections, Refusal
from failwell.engine.start import terms
from failwell.engine.start.terms import Written
from failwell.errors import CannotResume
from failwell.store.interface import Store

_WHY_NOT = {
    "running": "it is still running. Wait for it to end, or cancel it first.",
    "succeeded": "it has succeeded, so there is nothing left to run.",
    "rolled_back": "it has been rolled back, for good. Start the workflow again.",
}
#: By whether the loop's note was too long to carry.
_NOT_TO_REDO = {
    False: "has failed items, but its loop keeps no checkpoints, so every item would run again. "
    "Use each(..., checkpoint=True) to redo only the failed ones.",
    True: "has failed items, but the journal missed which others are done. Its worker's log names "
    "the failed ones.",
}


@dataclass
class Options:
    rerun_lost: bool = False
    rerun_expired: bool = False
    done: Mapping[Any, object] = field(default_factory=dict)
    arguments: Arguments = field(default_factory=dict)
    #: Arguments that name no step go only to the steps that went wrong by this cause.
    cause: str | None = None


@dataclass
class Choice:
    assembly: Assembly
    #: The steps that get another attempt.
    step_keys: list[str]
    #: The run's saved blobs that the resume needs; and the values given as done, and the
    #: corrected messages.
    blobs: dict[str, bytes]
    given: dict[str, bytes]
    #: Only failed loop items are run again.
    redo: bool
    #: Its key and its deadline, afresh.
    terms: Written = field(default_factory=lambda: Written({}, []))
    #: For the run's history.
    actions: dict[str, str] = field(default_factory=dict)


def choose(context: AppContext, record: Record, options: Options) -> Choice:
    assembly = assemble(record)
    run = assembly.run

    def refuse(why: str) -> CannotResume:
        return CannotResume(one_line(f"Run {run.id} cannot be resumed: {why}"))

    if run.state in _WHY_NOT:
        raise refuse(_WHY_NOT[run.state])
    if tickets.UNSAVED in record.flags:
        raise refuse("it was started with resumable=False, so the journal has no arguments of it.")
    redo = run.state == "partial"
    steps = [s for s in assembly.current if (s.failed_items and not s.allowed if redo else s.halts)]
    if record.is_undoing:
        # One that was never sent has no message. It goes with the next wave.
        steps = [step for step in steps if assembly.step_keys.get(step.id) in record.step_states]
    elif not steps:
        raise refuse(
            "it went on past an allowed failure, and the later steps have used the default. "
            "Start the workflow again if you need that step's result."
        )
    else:
        unsent = _left_to_polls(context, record, assembly)
        steps = [step for step in steps if step.id not in unsent]
    step_keys = {assembly.step_keys.get(step.id, ""): step for step in steps}
    polling = [name for name in record.step_states if record.latest(name).state == "broken"]
    if record.is_undoing:
        polling = [name for name in polling if not _went_forward(record, name)]
    blobs = blobs_of(context.store, record)
    try:
        context.payloads.require_keys(blobs.values())
    except MissingKey as error:
        raise CannotResume(f"Run {run.id} cannot be resumed here. {error}") from None
    chosen = Choice(assembly, [*step_keys, *polling], blobs, {}, redo)
    done = _done_by_step(options.done, [] if redo else steps, refuse)
    for step_key, step in step_keys.items():
        if problem := _problem(context, record, chosen, step_key, step, options, done):
            raise refuse(f"its step {step.task}[{step.id}] {problem}")
    if any(records.MESSAGE + name not in blobs for name in polling):
        raise refuse(
            "the task that joins its chord has no saved message. Start the workflow again."
        )
    try:
        _correct(context, record, chosen, step_keys, options)
    except Refusal as why:
        raise refuse(str(why)) from None
    chosen.terms = terms.renewed(context, record)
    chosen.actions["resume"] = "; ".join(_remarks(record, step_keys, options, done))
    return chosen


def _left_to_polls(context: AppContext, record: Record, assembly: Assembly) -> set[str]:
    """The chords' bodies that a cancel ended by a guess, and that their polls had yet to send."""
    guessed = {
        one.id
        for one in record.guesses()
        if one.state == "cancelled" and assembly.step_keys.get(one.id) not in record.step_states
    }
    if not guessed:
        return set()
    steps, found = assembly.run.steps, set[str]()
    polls = [one for one in map(record.latest, record.step_states) if one.task == canvas.UNLOCK]
    again = [one for one in polls if one.state in ("cancelled", "broken")]
    names = [records.MESSAGE + poll.step_key for poll in again]
    for saved in context.store.blobs(record.head.id, names).values() if names else ():
        with suppress(Exception):  # The poll's own check says what is wrong with its message.
            group = context.payloads.decode_message(saved).request(context.accept)["args"][0]
            body = {
                one.id for one in steps if canvas.join_id(group) in assembly.graph.before(one.id)
            }
            found |= body if body <= guessed else set()
    return found


def _went_forward(record: Record, step_key: str) -> bool:
    """A roll-back fences every attempt that went forward."""
    return record.is_fenced(f"{step_key}:{record.step_states[step_key].attempt_number}")


def _correct(
    context: AppContext, record: Record, chosen: Choice, steps: dict[str, Step], options: Options
) -> None:
    if not options.arguments:
        return
    kept = chosen.blobs | chosen.given
    saved = {step_key: kept[records.MESSAGE + step_key] for step_key in chosen.step_keys}
    again = {k: step for k, step in steps.items() if chosen.redo or records.VALUE + k not in kept}
    later = [s for s in chosen.assembly.current if s.state in ("skipped", "pending")]
    own = {step.id for step in steps.values()}
    # A step that is still under way carries its own copy of the later ones.
    elsewhere = any(one.open for name, one in record.step_states.items() if name not in saved)
    later = [] if chosen.redo or elsewhere else [s for s in later if s.id not in own]
    blobs, told = Corrections(context, saved, again, later).make(options.arguments, options.cause)
    chosen.given.update(blobs)
    chosen.actions.update({"correct": told} if told else {})


def _remarks(
    record: Record, steps: dict[str, Step], options: Options, done: dict[str, object]
) -> Iterator[str]:
    """What the person took upon themselves. A result has no name to redact it by, so none shows."""
    for step_key, step in steps.items():
        if step.id in done:
            yield f"{step.task}[{step.id}] was given its result by hand"
        elif options.rerun_lost and (how := _cut_off(record, step, step_key)):
            yield f"{step.task}[{step.id}] was {how}, and is run again"
    if options.rerun_expired:
        yield "expired steps are run"


def _cut_off(record: Record, step: Step, step_key: str) -> str:
    """How it ended, if that leaves open whether it has done its work."""
    attempt = record.latest(step_key)
    if step.state == "lost":
        return "lost"
    if not attempt.start and f"{records.LATE}{step_key}:{attempt.attempt_number}" in record.fields:
        return "run in an outage of the journal, after it had been given up"
    return "killed" * attempt.was_killed


def blobs_of(store: Store, record: Record) -> dict[str, bytes]:
    """All that a resume needs. A loop reads its own checkpoints."""
    wanted = [name for name in record.blobs if not name.startswith(records.CHECKPOINT)]
    return store.blobs(record.head.id, wanted)


def _done_by_step(
    done: Mapping[Any, object], steps: list[Step], refuse: Callable[[str], CannotResume]
) -> dict[str, object]:
    ids = {step.id.lower(): step.id for step in steps}
    found = {}
    for reference, value in done.items():
        typed = str(getattr(reference, "id", reference)).strip()
        if typed.lower() not in ids:
            choices = ", ".join(list(ids.values())[:5]) or "none"
            raise refuse(
                f"done names {typed}, which is not a step that went wrong. Those are: {choices}."
            )
        found[ids[typed.lower()]] = value
    return found


def _problem(
    context: AppContext,
    record: Record,
    chosen: Choice,
    step_key: str,
    step: Step,
    options: Options,
    done: dict[str, object],
) -> str | None:
    """Why one step stands in the way, if it does."""
    attempt = record.latest(step_key)
    again = "Start the workflow again."
    if chosen.redo and attempt.loops and not attempt.loops.get("checkpoint", True):
        return _NOT_TO_REDO[attempt.gap == carried.CUT_SHORT]
    try:
        message = context.payloads.decode_message(chosen.blobs[records.MESSAGE + step_key])
        request = message.request(context.accept)
    except KeyError:
        return f"has no saved message: the journal missed it, or dropped it to stay small. {again}"
    except ContentDisallowed:
        return "was saved in a format that this app's accept_content does not allow."
    except Exception:
        return f"has a saved message that is damaged. {again}"
    if step.id in done:
        try:
            value = context.payloads.encode_value(done[step.id], message.serializer)
            chosen.given[records.VALUE + step_key] = value
        except EncodeError as error:
            return f"cannot pass on the value given in done: {error}."
    runs_again = chosen.redo or not (step.id in done or records.VALUE + step_key in chosen.blobs)
    if attempt.unsaved == "all" or (runs_again and attempt.unsaved):
        by_hand = "Do it by hand and pass done={id: value}." if attempt.unsaved == "own" else again
        return f"has no saved message. {''.join(attempt.notes[:1])} {by_hand}"
    overrun = f"{records.OVERRUN}{step_key}:{attempt.attempt_number}" in record.fields
    if runs_again and overrun and not options.rerun_lost:
        return (
            "was running at the deadline, and is not known to have finished. Wait for it; or pass "
            "rerun_lost=True to run it again, or done={id: value} if it has done its work."
        )
    how = _cut_off(record, step, step_key)
    if runs_again and how and not (options.rerun_lost or attempt.repeatable):
        return (
            f"was {how}, so it may already have done its work. Pass rerun_lost=True to run "
            "it again, or done={id: value} if it has."
        )
    expires = moment(message.headers.get("expires"))
    expired = expires and expires <= context.app.now().timestamp()
    if runs_again and expired and not options.rerun_expired:
        return "is past its expires. Pass rerun_expired=True to run it all the same."
    if not chosen.redo and not _can_join(context, request, chosen):
        return f"is in a chord that has not ended, or whose other results were not saved. {again}"
    return None


def _can_join(context: AppContext, request: dict[str, Any], chosen: Choice) -> bool:
    adapter = results_in(context.app.backend)
    if not adapter.counts_chords:
        return True
    own = canvas.chord_slot_of(request.get("group"), None, request.get("chord"))
    around = canvas.chords_around(canvas.following(request["id"], request), own)
    return all(
        records.JOIN + digest(slot.group) in chosen.blobs
        or (adapter.joins_reports and _is_sent_again(chosen.assembly, slot.group))
        for slot, _ in around
    )


def _is_sent_again(assembly: Assembly, group: str) -> bool:
    """The step before a chord went wrong when it had sent only part of the header."""
    members = assembly.graph.before(canvas.join_id(group))
    halted = (step for step in assembly.current if step.halts and step.id not in members)
    after = ({one.id for one in assembly.after(step.id)} for step in halted)
    return len(members) > 1 and any(below.issuperset(members) for below in after)
