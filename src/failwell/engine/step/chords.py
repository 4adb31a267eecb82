"""A step that did not succeed, passed on to everything that waits for it.

Celery's own counter or polling task still decides when a chord's header is complete: each bad
member is reported to it. What it had collected by then is saved, for a resume to put back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import ChordError
from celery.result import GroupResult, result_from_tuple
from kombu.exceptions import EncodeError

from failwell import points
from failwell.adapters.results import results_in
from failwell.adapters.results.base import Member, leaf_ids, stand_in_id
from failwell.context import AppContext
from failwell.core import canvas, records
from failwell.core.canvas import ChordSlot, Leaf, Sig
from failwell.core.exceptions import root_cause
from failwell.core.payloads import SavedJoin
from failwell.core.ticket import UNSAVED, digest
from failwell.engine import errbacks, results
from failwell.engine.containment import Contained
from failwell.engine.joining import given_up, telling
from failwell.engine.step.attempt import Attempt
from failwell.engine.step.outbox import Phase
from failwell.errors import QUIET, Cancelled, DeadlineExceeded
from failwell.store.interface import Change


class Join(NamedTuple):
    group: str
    #: The header's results, where the caller has them.
    header: Any = None


joining: ContextVar[Join | None] = ContextVar("failwell_joining", default=None)


@contextmanager
def join_of(context: AppContext, group: str, body: Sig, header: Any = None) -> Iterator[None]:
    """Around the Celery code that may start a chord's body, or find that it cannot."""
    with Contained("sort out the errbacks of", "chord", group):
        errbacks.leave_to_outer_chord(context, body)
    attempt = Attempt.current()
    reset = joining.set(Join(group, header))
    try:
        with attempt.outbox.in_join(group) if attempt else nullcontext():
            yield
    finally:
        joining.reset(reset)


def polled_by(poll: Attempt) -> AbstractContextManager[None]:
    live = poll.live_request
    return join_of(poll.context, live.args[0], live.args[1], live.kwargs.get("result"))


def is_quiet(error: BaseException | None) -> bool:
    """Whether it is no fault: a stop or a cancel."""
    return error is not None and isinstance(root_cause(error, ChordError), QUIET)


def _for_body(member: str, error: BaseException, body: Sig) -> tuple[str, BaseException]:
    """What a chord's body ends with because of one member."""
    original = root_cause(error, ChordError)
    if is_quiet(original):
        return states.REVOKED, original
    # A group's is as in Celery, and a deadline is the whole run's.
    if body.get("subtask_type") == "group" or isinstance(original, DeadlineExceeded):
        return states.FAILURE, original
    wrapped = ChordError(f"Dependency {member} raised {original!r}")
    wrapped.__cause__ = original
    return states.FAILURE, wrapped


def pass_on(
    context: AppContext,
    leaves: Sequence[Leaf],
    state: str,
    error: BaseException,
    trace: str | None = None,
    own: tuple[Context, bool] | None = None,
) -> None:
    """Ends steps that can no longer run, and reports those in a chord's header to that chord.

    ``own`` is the request of the step that went wrong, and whether its result shows that.
    """
    shown = results.store_all(context, leaves, state, error, trace)
    members = [
        (results.context_for(context, leaf), leaf.id in shown) for leaf in leaves if leaf.chord_slot
    ]
    if own and own[0].chord and own[0].group:
        members.insert(0, own)
    for group, request in {request.group: request for request, _ in reversed(members)}.items():
        with Contained("end the chord's body for", request.task, request.id, but_outages=True):
            _end_body_early(
                context, ChordSlot(group, None, request.chord), request.id, error, trace
            )
    for request, stored in members:
        with Contained("tell the chord for", request.task, request.id, but_outages=True):
            _report(context, request, stored, state, error)


def _end_body_early(
    context: AppContext, chord_slot: ChordSlot, member: str, error: BaseException, trace: str | None
) -> None:
    """Ends a doomed chord's body at once, so that ``get()`` need not wait for the other members."""
    leaves = canvas.body_of(chord_slot.group, chord_slot.body).leaves
    if not leaves:
        return
    state, wrapped = _for_body(member, error, chord_slot.body)
    known = results.read(context, leaves[0].task, leaves[0].id).state
    if known in (states.FAILURE, states.SUCCESS, state):
        return
    # An outer chord's poll would end on this stop, though another member here may yet fail.
    wait = state == states.REVOKED and not results_in(context.app.backend).counts_chords
    results.store_all(
        context, [one for one in leaves if not (wait and one.chord_slot)], state, wrapped, trace
    )
    for outer in canvas.joins([leaf.chord_slot for leaf in leaves]):
        _end_body_early(context, outer, member, error, trace)


def _report(
    context: AppContext, request: Context, stored: bool, state: str, error: BaseException
) -> None:
    backend = results.backend_for(context, request.task)
    adapter = results_in(backend)
    if not stored and adapter.readable and not adapter.joins_reports:
        stand_in = results.bare_context(stand_in_id(request.id), request.task)
        results.store(backend, stand_in, state, error, None)
    adapter.keep_header(request.group)
    backend.on_chord_part_return(request, state, error)


def _header(context: AppContext, join: Join) -> GroupResult | None:
    members = [result_from_tuple(member, context.app) for member in join.header or ()]
    return GroupResult(join.group, members, app=context.app) if members else None


def refuse_if_given_up(poll: Attempt) -> None:
    """Just before a poll sends its chord's body."""
    ended, join = [], joining.get()
    with Contained("look for lost members for", poll.name, poll.id):
        if header := join and _header(poll.context, join):
            ended = given_up.among(poll, set(leaf_ids(header)))
    if ended:
        raise ended[0].result


def collected(
    context: AppContext, backend: Backend, join: Join
) -> tuple[GroupResult | None, list[Member]]:
    """The header's shape, if the backend needs one, and what each member came to."""
    header = _header(context, join) or backend.restore_group(join.group, cache=False)
    return header, results_in(backend).members(join.group, header)


def fail(
    context: AppContext,
    backend: Backend,
    body: Sig,
    error: BaseException,
    ended: Sequence[Member] = (),
) -> None:
    """A chord cannot start its body. ``ended`` outranks what the backend has of those members."""
    join, attempt = joining.get(), Attempt.current()
    if join and attempt and join.group in attempt.record.unsent:
        return  # It has joined, and only Celery's clearing up has met the outage.
    if attempt and attempt.delivery.is_poll and attempt.over:
        return  # It was given up, and Celery takes its refused retry for the chord's failure.
    found = None
    if join:
        with Contained("read the members' results of", "chord", join.group, but_outages=True):
            found = collected(context, backend, join)
    header, parts = found or (None, [])
    if attempt and attempt.delivery.is_poll:
        with Contained("look for lost members for", attempt.name, attempt.id):
            ended = given_up.among(attempt, {p.id for p in parts if p.state == states.SUCCESS})
    parts = [*(part for part in parts if all(part.id != one.id for one in ended)), *ended]
    bad = [part for part in parts if part.state in states.PROPAGATE_STATES]
    cancelled = any(isinstance(root_cause(part.result, ChordError), Cancelled) for part in bad)
    state = states.REVOKED if isinstance(error, Cancelled) else states.FAILURE
    if bad:
        worst = next((part for part in bad if not is_quiet(part.result)), bad[0])
        state, error = _for_body(worst.id, worst.result, body)
    if join and attempt:
        attempt.needs(records.FINISH)
        attempt.body.could_not_join(None if bad else error)
        attempt.note(chord_failed=attempt.delivery.is_poll)
        with Contained("save the join of", "chord", join.group):
            if found:
                _save(attempt, backend, join.group, header, parts, complete=not bad)
    leaves = canvas.body_of(join.group if join else "", body).leaves
    trace = _traceback_of(backend, worst) if bad and state == states.FAILURE else None
    points.reach("before failing a chord")
    with _aside(attempt):
        results.store_all(context, leaves, state, error, trace)
        due = state == states.FAILURE and not cancelled
        if due and attempt and join and telling.is_left_to_another(attempt, join.group):
            return  # With the chords around it too, so that one step's ending redoes it all.
        if due and _first_to_tell(attempt, join):
            errbacks.call_for_body(context, backend, body, error)
        pass_on(context, [leaf for leaf in leaves if leaf.chord_slot], state, error, trace)
    if attempt and attempt.delivery.is_poll:
        attempt.note(chord_ended=True)  # Until here, an outage makes the poll start over.
    elif attempt and join:
        _first_to_tell(attempt, join)  # Also where no errback was due: see ``recount``.
        with Contained("let go of the count of", "chord", join.group):
            results_in(backend).after_failure(join.group)


def _traceback_of(backend: Backend, member: Member) -> str | None:
    with Contained("read the traceback of", "chord member", member.id, but_outages=True):
        return results_in(backend).read(member.id).traceback
    return None


def _first_to_tell(attempt: Attempt | None, join: Join | None) -> bool:
    """An ending that was deferred starts over, and must not call the errbacks again."""
    if attempt is None or join is None:
        return True
    called = attempt.record.errbacks_called
    if attempt.run_cancelled or join.group in called:
        return False
    attempt.note(errbacks_called=[*called, join.group])
    return not (attempt.delivery.is_poll and given_up.is_half_sent(attempt))


@contextmanager
def _aside(attempt: Attempt | None) -> Iterator[None]:
    """What an errback publishes or waits for is no part of the join."""
    reset = joining.set(None)
    try:
        with attempt.outbox.during(Phase.AFTER) if attempt else nullcontext():
            yield
    finally:
        joining.reset(reset)


def _save(
    attempt: Attempt,
    backend: Backend,
    group: str,
    header: GroupResult | None,
    parts: list[Member],
    complete: bool,
) -> None:
    # If every member succeeded and the body could not be sent, a resume reports this one again.
    again = attempt.id if complete else None
    good = [part for part in parts if part.state == states.SUCCESS and part.id != again]
    if UNSAVED in attempt.delivery.ticket.flags:
        good = []  # They are the body's arguments.
    saved: SavedJoin = {
        "group": group,
        "size": len(parts),
        "header": header and header.as_tuple(),
        "parts": [(part.id, part.position, part.result) for part in good],
    }
    try:
        blob = attempt.context.payloads.encode_join(saved, backend)
    except EncodeError:
        return
    name = records.JOIN + digest(group)
    # At once, since an errback comes next, and this process may not outlive it.
    if not attempt.update_run(Change(blobs={name: blob})):
        attempt.keep(name, blob)


def restore(context: AppContext, saved: SavedJoin, tick: Callable[[], None]) -> None:
    """Puts a failed chord back as it was before its bad members ended."""
    backend, group = context.app.backend, saved["group"]
    if saved["header"]:
        results.restore(backend, {name: value for name, _, value in saved["parts"]}, tick)
    if not results_in(backend).counts_chords:
        return
    results_in(backend).forget_chord(group)
    # The join cannot complete here, since the bad members are missing, so any body will do.
    body = {"task": "", "args": (), "kwargs": {}, "options": {}, "chord_size": saved["size"]}
    if saved["header"]:
        backend.apply_chord((group, result_from_tuple(saved["header"], context.app).results), body)
    backend.set_chord_size(group, saved["size"])
    for name, position, value in saved["parts"]:
        tick()
        request = Context(id=name, group=group, group_index=position, chord=body, headers={})
        backend.on_chord_part_return(request, states.SUCCESS, value)
