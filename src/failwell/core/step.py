"""The rules of a step, and of what it does to its run. They stand here and nowhere else.

``decide`` is given an event and a view of the run, and returns the edit to make. A store commits
that edit only if the view still holds (``store/commit.py``).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from failwell.core.records import (
    CLEAN,
    CLOSED,
    ENDING,
    ERASED,
    FENCE,
    FINISH,
    HELD,
    KEPT_ATTEMPTS,
    LATE,
    MESSAGE,
    PROGRESS,
    QUEUED,
    RETURNABLE,
    STEP,
    SWEEP,
    WAITING,
    StepState,
    attempt_field,
    worker_of,
)

# How a close leaves its step, beside CLOSED and RETURNABLE.
RETRIED = "retried"  # queued again, for its next attempt
RELEASED = "released"  # the broker will redeliver it
CRASHED = "crashed"  # the same, after the step's process died
OVERTAKEN = "overtaken"  # as it is: the attempt was refused the right to end the step

#: In milliseconds: how soon a run that only a sweep can finish is swept.
SWEEP_SOON = 500


@dataclass
class Write:
    """What a claim and a close share."""

    run: str
    step_key: str
    attempt_number: int
    owner: str
    #: The attempt's record, as JSON.
    record: str
    #: Set only where the run does not have them yet.
    fields: dict[str, str] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    #: Ids under which ``find`` gives this run.
    ids: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    finish_by: int = CLEAN
    #: How long the owner may go without a heartbeat.
    lease: int = 15_000


@dataclass
class Claim(Write):
    """A worker is about to run a step, or (``waiting``) holds it until its ETA."""

    task: str = ""
    nonce: str = ""
    #: The attempt that sent the message. If that one was fenced, this one must not run.
    sender: str = ""
    waiting: bool = False
    #: The message is acknowledged late, so the broker may deliver it again.
    redeliverable: bool = False
    #: The owner that is handing the step over.
    take_from: str = ""

    @property
    def seems_first(self) -> bool:
        """A run's first step brings its plan, and its publisher brings no message."""
        return not self.sender and bool(self.ids or self.tags or not self.blobs)


@dataclass
class Close(Write):
    """An attempt is over."""

    status: str = CLOSED
    #: The records of the steps that it published, by step key.
    children: dict[str, str] = field(default_factory=dict)
    keep_message: bool = False
    #: The counter to add one to.
    count: str = ""
    #: If this close leaves no step open, that does not prove a success: the caller finishes it.
    unsure: bool = False


@dataclass
class Guess(Close):
    """Closes a step on evidence from outside the journal, unless it has since heard more."""

    #: The step as it was before that evidence was read.
    seen: StepState | None = None


class Swap(NamedTuple):
    """Changes a memo, a text that belongs to no run, if it is still ``old``. Empty is absent."""

    kind: str
    name: str
    old: str
    new: str
    #: Milliseconds until ``due_memos`` gives it.
    due: int = 0


@dataclass
class Start(Close):
    """Makes a run before its first messages are sent: the close of a sender that made no claim."""

    task: str = ""
    #: Only the last may be another's by now. The others are named after this run.
    memos: Sequence[Swap] = ()


class BeginEnding(NamedTuple):
    """An owner asks for the right to end an attempt, which only one can have."""

    run: str
    step_key: str
    attempt_number: int
    owner: str
    lease: int
    #: Ends the attempt from outside: the step must be that owner's or nobody's.
    take_from: str | None = None
    #: With ``take_from``: whatever the attempt publishes is refused from now on.
    fence: bool = True


@dataclass
class Change:
    """To a run. ``None`` leaves a part alone; as a field or blob, it deletes it."""

    state: str | None = None
    summary: str | None = None
    cancelled: bool | None = None
    finish_by: int | None = None
    step_states: dict[str, StepState] = field(default_factory=dict)
    fields: dict[str, str | None] = field(default_factory=dict)
    blobs: dict[str, bytes | None] = field(default_factory=dict)
    #: Closed steps that leave the record.
    forget_steps: Sequence[str] = ()
    #: Ids under which ``find`` is no longer to give the run.
    forget_ids: Sequence[str] = ()
    #: Replaces the run's causes: id to JSON.
    causes: dict[str, str] | None = None
    #: In milliseconds. A cause that no run has joined for so long opens again.
    quiet_for: int = 10**13
    #: Milliseconds until the run is next swept; negative for never.
    due: int | None = None
    #: For any step that is set to held.
    lease: int = 0
    #: Nothing is changed in a run that has ended.
    if_running: bool = False
    #: Nothing is changed unless all of these can be: the store raises ``MemoMoved``.
    memos: Sequence[Swap] = ()


class Update(NamedTuple):
    run: str
    change: Change
    version: int | None = None


Event = Claim | Close | BeginEnding | Update


class RunView(NamedTuple):
    #: Empty if the journal has no such run.
    state: str = ""
    open_steps: int = 0
    version: int = 0
    finish_by: int = CLEAN
    cancelled: bool = False
    tags: Sequence[str] = ()


class View(NamedTuple):
    """What a decision goes by."""

    run: RunView = RunView()
    #: Those of the entries that ``consulted`` names which the run has, as they are stored.
    entries: Mapping[str, str] = {}
    #: Likewise its tombstones, each with the last attempt that is over.
    tombstones: Mapping[str, int] = {}
    #: The run's id, or one that the event gives it, was cancelled before any run had it.
    forbidden: bool = False
    #: The journal has no room for steps that only wait.
    full: bool = False

    def step(self, step_key: str) -> StepState | None:
        """A damaged state counts as none."""
        try:
            packed = self.entries.get(STEP + step_key)
            return StepState.unpack(packed) if packed else None
        except ValueError:
            return None

    def pruned(self, step_key: str) -> StepState | None:
        """What a tombstone stands for, unless the step has been recorded again since."""
        if step_key not in self.tombstones or STEP + step_key in self.entries:
            return None
        return StepState(self.tombstones[step_key], CLOSED)


class Progress(NamedTuple):
    """The part of an edit that may depend on whether a step is left open. As in ``Change``."""

    state: str | None = None
    due: int | None = None
    finish_by: int | None = None


@dataclass
class Edit(Change):
    """A change that has been decided on. Siblings' edits hold in any order."""

    #: What ``step_states`` adds to the count of open steps.
    opened: int = 0
    #: Each that the run lacks is added as queued, with this record, and counts as open.
    children: Mapping[str, str] | None = None
    #: By child: its message, which is saved only if the child is added and the journal has room.
    child_messages: Mapping[str, bytes] | None = None
    #: These two are set only where the run lacks them.
    new_fields: Mapping[str, str] | None = None
    task: str = ""
    # These three are added to.
    ids: Sequence[str] = ()
    tags: Sequence[str] = ()
    count: str = ""
    #: The run's ``finish_by`` is raised to this.
    finish_by_at_least: int = CLEAN
    #: Takes the place of ``progress`` if the count of open steps comes to zero.
    if_none_open: Progress | None = None
    #: It moves the run's version on.
    active: bool = True

    @property
    def progress(self) -> Progress:
        return Progress(self.state, self.due, self.finish_by)


class Decision(NamedTuple):
    edit: Edit | None = None
    granted: bool = False
    deaths: str = ""
    #: The journal had lost this later step's run.
    unplanned: bool = False
    #: The claim came while the step was being ended, in a run that is cancelled.
    being_halted: bool = False
    #: A redelivery took the step from an owner that was ending it.
    was_ending: bool = False


def consulted(event: Event) -> tuple[list[str], list[str]]:
    """The names of the entries, and of the tombstones, that the decision depends on."""
    if isinstance(event, Update):
        return [STEP + step_key for step_key in event.change.step_states], []
    entries, tombstones = [STEP + event.step_key], [event.step_key]
    if isinstance(event, Close) or (isinstance(event, Claim) and event.take_from):
        entries.append(_fence(event))
    if isinstance(event, Claim) and event.sender:
        entries.append(FENCE + event.sender)
        tombstones.append(FENCE + event.sender)
    return entries, tombstones


def decide(view: View, event: Event) -> Decision:
    if view.run.state == ERASED:
        return _on_stub(view, event)
    if isinstance(event, Claim):
        return _claim(view, event)
    if isinstance(event, Close):
        return _start(view, event) if type(event) is Start else _close(view, event)
    if isinstance(event, BeginEnding):
        return _begin_ending(view, event)
    return _update(view, event)


def caller_must_finish(run: RunView) -> bool:
    """Of a run as a close has left it."""
    return not run.open_steps and run.state == "running" and run.finish_by < SWEEP


def claimed(step: StepState | None, claim: Claim, fenced: bool) -> tuple[bool, StepState | None]:
    """Whether the step may run, and its new state if that changes."""
    same = step if step and step.attempt_number == claim.attempt_number else None
    if same and same.owner == claim.owner and same.status != WAITING:
        return same.busy, None
    superseded = step and step.attempt_number > claim.attempt_number
    # A step that was claimed before the fence is open, and nothing else would end it.
    void = fenced and not (same and same.open and same.owner)
    if void or superseded or (same and same.status == CLOSED):
        return False, None
    deaths = same.deaths if same else ""
    if same and same.busy and same.owner != claim.take_from:
        if claim.waiting:
            return True, None
        if not claim.redeliverable or same.nonce != claim.nonce:
            return False, None
        deaths = f"{deaths} {worker_of(same.owner)}".strip()
    status = WAITING if claim.waiting else HELD
    return True, StepState(claim.attempt_number, status, claim.owner, claim.nonce, deaths)


def begun_ending(step: StepState | None, event: BeginEnding) -> StepState | None:
    """The step as its new owner's, or ``None`` if the attempt is somebody else's to end."""
    outside = event.take_from is not None
    if step is None or step.attempt_number < event.attempt_number:
        return StepState(event.attempt_number, ENDING, event.owner)
    if step.attempt_number > event.attempt_number or step.status == CLOSED:
        return None
    if step.status == RETURNABLE and outside:
        return None
    if step.busy and step.owner not in (event.owner, event.take_from):
        # Of two live deliveries of one message, the first to finish wins.
        if step.status == ENDING or outside:
            return None
    return step._replace(status=ENDING, owner=event.owner)


def closed(
    step: StepState | None, close: Close, fenced: bool
) -> StepState | Literal["superseded", "repeat", "late"]:
    """The step's new state, unless a later attempt has begun or another has ended this one."""
    number, releasing = close.attempt_number, close.status in (RELEASED, CRASHED)
    if close.status == OVERTAKEN:
        return "late"
    if step and step.attempt_number > number:
        return "late" if fenced else "superseded"
    same = step if step and step.attempt_number == number else StepState(number)
    mine = same.owner == close.owner
    if mine and (not same.open or (releasing and same.status == QUEUED)):
        return "repeat"
    if not mine and same.owner and releasing:
        return "repeat"
    if not mine and same.status in (CLOSED, ENDING):
        return "late"
    if close.status == RETRIED:
        return StepState(number + 1)
    deaths = f"{same.deaths} !".strip() if close.status == CRASHED else same.deaths
    return StepState(number, QUEUED if releasing else close.status, close.owner, same.nonce, deaths)


def _claim(view: View, claim: Claim) -> Decision:
    step_key, fence = claim.step_key, FENCE + claim.sender
    old = view.step(step_key) or view.pruned(step_key)
    fence_pruned = fence in view.tombstones and STEP + step_key not in view.entries
    granted, new = claimed(old, claim, fence in view.entries or fence_pruned)
    if new is None:
        if old and _hands_over_too_late(view, old, claim):
            return Decision(_late_note(claim))
        if not (granted and old):
            return Decision(being_halted=bool(view.run.cancelled and old and old.status == ENDING))
        # Its owner claims again to bring failed items, or the plan of a run that the journal lost.
        brings_items = f"{PROGRESS}{step_key}:{claim.attempt_number}" in claim.fields
        brings = old.owner == claim.owner and (brings_items or (claim.tags and not view.run.tags))
        edit = _edit_for(view, claim, active=False) if brings else None
        return Decision(edit, True, old.deaths)
    # A cancelled id must not wait for its ETA, so then it is recorded all the same.
    if claim.waiting and view.full and not view.forbidden:
        return Decision(None, True, new.deaths)
    edit = _edit_for(view, claim, first=claim.sender.partition(":")[0] in ("", step_key))
    _set_step(edit, step_key, old, new)
    edit.fields[attempt_field(step_key, claim.attempt_number)] = claim.record
    if old and old.status == RETURNABLE and not view.run.cancelled:
        # The broker has brought it back after all, and what it sends this time must run.
        edit.fields[_fence(claim)] = None
    edit.task = claim.task
    unplanned = bool(not view.run.state and claim.sender and not claim.tags)
    was_ending = bool(old and old.status == ENDING and len(new.deaths) > len(old.deaths))
    return Decision(edit, True, new.deaths, unplanned, was_ending=was_ending)


def _hands_over_too_late(view: View, step: StepState, claim: Claim) -> bool:
    """The attempt has run, and would leave its close to another; but a third has ended it."""
    fenced = claim.take_from not in ("", view.entries.get(_fence(claim), claim.take_from))
    # A replay may repeat one that was granted, and that has given the step its nonce.
    return fenced and not step.open and step.nonce != claim.nonce


def _late_note(write: Write) -> Edit:
    return Edit(fields={f"{LATE}{write.step_key}:{write.attempt_number}": "{}"}, active=False)


def _begin_ending(view: View, event: BeginEnding) -> Decision:
    old = view.step(event.step_key) or view.pruned(event.step_key)
    if not (new := begun_ending(old, event)):
        return Decision()
    edit = Edit(lease=event.lease)
    _keep_running(edit, view, event.run, ())
    _set_step(edit, event.step_key, old, new)
    if event.take_from is not None and event.fence:
        edit.fields[_fence(event)] = event.owner
    return Decision(edit, True, new.deaths)


def _close(view: View, close: Close) -> Decision:
    step_key, number = close.step_key, close.attempt_number
    if (pruned := view.pruned(step_key)) and pruned.attempt_number >= number:
        return Decision()
    old = view.step(step_key)
    if type(close) is Guess and old != close.seen:
        return Decision()
    new = closed(old, close, fenced=view.entries.get(_fence(close), close.owner) != close.owner)
    if new == "repeat":
        return Decision(None, True)
    if new == "late":
        return Decision(_late_note(close) if view.run.state else None)
    edit = _edit_for(view, close)
    # A superseded attempt must not take the slot of one that came 20 attempts later.
    if not old or old.attempt_number - number < KEPT_ATTEMPTS:
        edit.fields[attempt_field(step_key, number)] = close.record
    if isinstance(new, StepState):
        _set_step(edit, step_key, old, new)
        edit.count = close.count
        if not close.keep_message:
            edit.blobs.setdefault(MESSAGE + step_key, None)
    else:
        # It is that of its retry, whose own claim has been first.
        edit.blobs.pop(MESSAGE + step_key, None)
    edit.children = close.children
    if close.children and not close.count and not (old and old.nonce):
        # It came as no message, so it is a publisher, whose lease had put the first sweep off.
        edit.due = close.lease
    if close.blobs:
        kept = ((child, edit.blobs.pop(MESSAGE + child, None)) for child in close.children)
        edit.child_messages = {child: message for child, message in kept if message}
    edit.if_none_open = _after_last_step(view.run, edit, close)
    return Decision(edit, True)


def _start(view: View, start: Start) -> Decision:
    if view.run.state:
        return Decision(None, True)
    edit = _edit_for(view, start, first=True)
    _set_step(edit, start.step_key, None, StepState(0, CLOSED, start.owner))
    edit.fields[attempt_field(start.step_key, 0)] = start.record
    edit.child_messages = {name[len(MESSAGE) :]: blob for name, blob in start.blobs.items()}
    edit.blobs, edit.children, edit.task, edit.memos = {}, start.children, start.task, start.memos
    if not start.children:
        edit.state, edit.due = "succeeded", -1
    return Decision(edit, True)


def _after_last_step(run: RunView, edit: Edit, close: Close) -> Progress:
    finish_by = max(run.finish_by, edit.finish_by_at_least, FINISH if close.unsure else CLEAN)
    if finish_by == CLEAN and not (run.cancelled or edit.cancelled):
        return Progress("succeeded", -1, finish_by)
    # The sweep finishes the run if the caller cannot.
    due = SWEEP_SOON if finish_by == SWEEP else close.lease // 3
    return Progress(None if run.state == "running" else "running", due, finish_by)


def _update(view: View, update: Update) -> Decision:
    if not view.run.state or update.version not in (None, view.run.version):
        return Decision()
    if update.change.if_running and view.run.state != "running":
        return Decision()
    edit = Edit(**vars(update.change), active=update.version is not None)
    if edit.causes and not edit.state:
        edit.finish_by_at_least = FINISH  # The store would leave a success in its cause.
    edit.step_states = {}
    for step_key, new in update.change.step_states.items():
        _set_step(edit, step_key, view.step(step_key), new)
    edit.fields = edit.fields | {STEP + step_key: None for step_key in edit.forget_steps}
    return Decision(edit, True)


def _on_stub(view: View, event: Event) -> Decision:
    """Of an erased run. A step that it does not know may be healthy, so that runs unrecorded."""
    if isinstance(event, Update):
        if event.change.state == ERASED:
            return _update(view, event)
        return Decision(Edit(due=event.change.due, active=False))
    decision = decide(view._replace(run=view.run._replace(state="running")), event)
    # An empty edit still stores the result that may go with a close.
    return decision._replace(edit=decision.edit and Edit(active=decision.edit.active))


def _edit_for(view: View, write: Write, first: bool = False, active: bool = True) -> Edit:
    edit = Edit(
        blobs={name: blob for name, blob in write.blobs.items() if blob},
        lease=write.lease,
        new_fields=write.fields,
        tags=write.tags,
        finish_by_at_least=write.finish_by,
        active=active,
    )
    _keep_running(edit, view, write.run, write.ids, first)
    return edit


def _keep_running(
    edit: Edit, view: View, run: str, ids: Sequence[str], first: bool = False
) -> None:
    """Creates the run, or reopens it. ``first`` says that no step came before this one."""
    state = view.run.state
    if state != "running":
        edit.state, edit.due = "running", edit.lease
    if not state and not first:
        # Earlier steps went unrecorded, so the count of open steps proves nothing.
        edit.finish_by_at_least = SWEEP
    if ids or not state:
        edit.ids = [*ids, run]
        edit.cancelled = view.forbidden or None


def _set_step(edit: Edit, step_key: str, old: StepState | None, new: StepState) -> None:
    edit.step_states[step_key] = new
    edit.opened += new.open - bool(old and old.open)


def _fence(event: Write | BeginEnding) -> str:
    return f"{FENCE}{event.step_key}:{event.attempt_number}"
