"""Starts a run: Celery prepares its messages, the journal takes them, and then the broker."""

from dataclasses import replace

from celery.canvas import Signature

from failwell.adapters import compat
from failwell.adapters.journal import HOW_TO_TURN_ON
from failwell.context import AppContext, logger
from failwell.core import canvas, marks, outline
from failwell.core.redaction.redact import one_line
from failwell.core.step import Start
from failwell.engine.containment import Contained
from failwell.engine.publisher import replay_when_back
from failwell.engine.sending import sender_for
from failwell.engine.start import shapes, unsent
from failwell.engine.start.shapes import Result
from failwell.engine.start.starter import Starter
from failwell.engine.start.terms import Terms, Written
from failwell.engine.start.unsent import UNTOUCHED, Unsent
from failwell.errors import JournalUnavailable
from failwell.retention import keys, pruner
from failwell.store.interface import Change, MemoMoved, Store


def start(context: AppContext, workflow: Signature, terms: Terms) -> Result:
    _check(workflow, terms)
    if context.app.conf.task_always_eager:
        if terms.roll_back:
            logger.warning("Eager mode has no journal, so nothing is rolled back.")
        if terms.key or terms.deadline:
            logger.warning("Eager mode has no journal, so start ignores its key and its deadline.")
        return workflow.apply_async()
    if terms.roll_back and context.journal is None:
        raise JournalUnavailable(f"roll_back=True needs a journal. {HOW_TO_TURN_ON}")
    # Celery lists what a task sends in that task's result, as soon as it is prepared.
    caller = context.app.current_worker_task
    trail = caller.request.children if caller else []
    before, flags = len(trail), terms.flags(context)
    starter = Starter(context, sender_for(context).parent, flags)
    written, goes = terms.written(starter.ticket.run, flags), False
    try:
        if terms.key:
            result = _start_once(starter, workflow, terms, written)
        else:
            result = _start(starter, workflow, written)
        goes = starter.released
        return result
    finally:
        if not goes:
            del trail[before:]
            starter.discard()


def _check(workflow: Signature, terms: Terms) -> None:
    if own := workflow.options.keys() & {"connection", "producer", "publisher"}:
        raise ValueError(f"start sends on the app's own broker. Leave out the option {min(own)}.")
    for part in () if terms.resumable else canvas.parts(workflow):
        for _, handler, _ in marks.handlers(part.get("options") or {}, {}):
            if outline.arguments_for(outline.EVERY_TASK, handler):
                raise ValueError(
                    "on_end keeps its handler in the journal, which holds no arguments of a run "
                    "with resumable=False. Give the handler no arguments of its own."
                )


def _with(event: Start, written: Written) -> Start:
    return replace(event, fields=event.fields | written.fields, memos=written.memos)


def _start(starter: Starter, workflow: Signature, written: Written) -> Result:
    """With no key. If the journal is away, the run goes as it would in plain Celery."""
    result, journal = starter.prepare(workflow), starter.context.journal
    event = _with(starter.event(), written)
    if journal and journal.ask(lambda store: store.close(event)) is not None:
        _publish(starter, event)
        return result
    writes = starter.go_unrecorded(event)
    try:
        starter.publish()
    except BaseException:
        if journal:  # It may have taken the write without saying so.
            unsent.settle_later(Unsent.of(starter, event))
        raise
    finally:
        if journal and writes and starter.has_sent:
            journal.keep(writes)
            replay_when_back(journal)
    return result


def _start_once(starter: Starter, workflow: Signature, terms: Terms, written: Written) -> Result:
    context, last = starter.context, keys.Holder()
    store = _store_for_keys(context)
    # Preparing a chord writes to the result backend, perhaps under the first run's own ids.
    kinds = {part.get("subtask_type") for part in canvas.parts(workflow)}
    if "chord" in kinds or {"chain", "group"} <= kinds:  # A chain makes a chord of a group.
        last = _join(store, terms.key)
        if last.hold and last.left > 0:
            return shapes.result_of(context, last.hold)
    try:
        result = starter.prepare(workflow)
    except Exception:
        store.now()  # If the result backend is away with the journal, this says so plainly.
        raise
    bare = starter.event()
    hold = keys.Hold(bare.run, terms.unique_for, shapes.parts_of(context, result))
    while last.left <= 0:
        event = _with(bare, written.holding(terms.key, last.stored, hold))
        try:
            store.close(event)
            break
        except MemoMoved:
            last = _join(store, terms.key)
        except BaseException:
            # It may have taken the write without saying so.
            unsent.settle_later(Unsent.of(starter, event))
            raise
    if last.hold and last.left > 0 and last.hold.run != hold.run:
        return shapes.result_of(context, last.hold)
    _publish(starter, event)
    return result


def _store_for_keys(context: AppContext) -> Store:
    if context.journal and context.journal.is_locked():
        raise JournalUnavailable(
            "The journal is in Django's SQLite database, which this transaction has locked, so no "
            "key can be taken. Call start from transaction.on_commit."
        )
    return context.store


def _join(store: Store, key: str) -> keys.Holder:
    """Touches a run that has the key, so that it is not withdrawn if its publish then fails."""
    while True:
        found = keys.holder(store, keys.name_of(key))
        run = found.record
        if not (run and run.head.state == "running" and run.version == UNTOUCHED):
            return found
        if store.update(run.head.id, Change(), UNTOUCHED):
            return found


def _publish(starter: Starter, event: Start) -> None:
    context, journal = starter.context, starter.context.journal
    assert journal is not None
    try:
        starter.publish()
    except BaseException as error:
        goes_on = False
        with Contained("take back", "run", event.run):
            goes_on = unsent.settle(Unsent.of(starter, event))
        if not (goes_on and isinstance(error, Exception)) or isinstance(error, compat.STEERING):
            raise
        text = "Sending run %s failed (%s) after it had begun. A worker will send what is left."
        logger.warning(text, event.run, one_line(repr(error)))
    if starter.is_amended:
        journal.ask(starter.amend)
    with journal.in_background():
        journal.ask(lambda store: pruner.prune_unattended(context, store))
