"""What a run leaves outside its record: results, spooled writes and its causes' examples."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import TypedDict, cast

from celery.backends.base import Backend

from failwell.adapters.results import results_in
from failwell.adapters.results.base import StoredResult, stand_in_id
from failwell.context import AppContext
from failwell.core import marks, records
from failwell.core.message import moment
from failwell.core.records import Head, Record, dump
from failwell.core.report.assemble import assemble
from failwell.core.report.verdict import EXAMPLE_LENGTH, causes_of
from failwell.core.search import texts
from failwell.core.ticket import digest
from failwell.engine import addons, results
from failwell.engine.partial import carried
from failwell.store.interface import CAUSE, Store, key


class Traces(TypedDict):
    #: Each step's task, by its id.
    steps: dict[str, str]
    groups: list[str]
    #: Digests of its errors' messages.
    errors: list[str]
    #: Its tenant, if it has one.
    schema: str
    ended: int


def of(context: AppContext, record: Record) -> Traces:
    attempts = [*record.attempts.values(), *record.guesses()]
    steps = {step.id: step.task for step in assemble(record).run.steps}
    steps |= {one.id: one.task for one in attempts if one.id and one.id not in steps}
    # The index also has the groups that never started. A chord's body may have its header's id.
    groups = set(context.store.ids(record.head.id)) - {*map(key, steps), record.head.id}
    groups |= {group for one in attempts for group in (one.group, one.chord) if group}
    found = texts.texts_in(texts.cut(record.fields))
    errors = {digest(one.text[:EXAMPLE_LENGTH]) for one in found if one.kind == "error"}
    return Traces(
        steps=steps,
        groups=sorted(groups),
        errors=sorted(errors),
        schema=_schema(context, record),
        ended=record.head.updated,
    )


def _schema(context: AppContext, record: Record) -> str:
    if schema := record.get(records.TENANT).get("schema"):
        return str(schema)
    # An older worker has left it only in the saved messages.
    names = [name for name in record.blobs if name.startswith(records.MESSAGE)]
    for blob in context.store.blobs(record.head.id, names[:1]).values():
        with suppress(Exception):  # Erasing needs no key, and no record that is whole.
            return str(context.payloads.decode_message(blob).headers.get(marks.SCHEMA) or "")
    return ""


def erase(context: AppContext, run: str, payload: Mapping[str, object]) -> None:
    left = cast(Traces, {**Traces(steps={}, groups=[], errors=[], schema="", ended=0), **payload})
    assert context.journal is not None
    context.journal.spool.erase(run)
    while _replace_examples(context.store, set(left["errors"])):
        pass
    task = next(iter(left["steps"].values()), "")
    with addons.schema_of(context, {marks.SCHEMA: left["schema"], "task": task, "id": run}):
        _erase_results(context, run, left)


def _erase_results(context: AppContext, run: str, left: Traces) -> None:
    store, steps = context.store, left["steps"]

    def later_runs(id: str) -> list[Head]:
        latest = store.find(key(id), limit=1)
        return store.heads(latest) if latest not in ([], [run]) else []

    def is_its_own(id: str, result: StoredResult) -> bool:
        """Of two runs with one id it may be either's: some backends keep the first success."""
        done = 1000 * (moment(result.date_done) or inf)
        return all(done <= (left["ended"] + later.created) / 2 for later in later_runs(id))

    by_backend: dict[Backend, list[str]] = defaultdict(list, {context.app.backend: []})
    for step_id, task in steps.items():
        by_backend[results.backend_for(context, task)].append(step_id)
    groups = [group for group in left["groups"] if not later_runs(group)]
    for backend, ids in by_backend.items():
        if not (stored := results_in(backend)).readable:
            continue
        ids.extend([*map(stand_in_id, ids)] if groups and not stored.joins_reports else ())
        if backend is context.app.backend:
            ids.extend(carried.result_id(run, step_id) for step_id in ("", *steps))
        for start in range(0, len(ids), stored.batch_size):
            # Only those that exist, since some backends can only write over one.
            found = stored.read_many(ids[start : start + stored.batch_size]).items()
            own = [id for id, result in found if is_its_own(id, result)]
            stored.forget(own, lambda id: results.bare_context(id, steps.get(id)))
        for group in groups:
            stored.forget_chord(group)
            with suppress(NotImplementedError):
                # django-celery-results raises if it is asked to delete one that it lacks.
                if backend.restore_group(group, cache=False) is not None:
                    backend.delete_group(group)


def _replace_examples(store: Store, errors: set[str]) -> bool:
    """A cause shows its latest run's message, even if that run has left it. True to go again."""
    for cause, old in store.descriptions().items() if errors else ():
        shown = texts.first(texts.texts_in(old), "error")
        if not shown or digest(shown) not in errors:
            continue
        run, message = _example(store, cause)
        new = old.replace(f'"message":{dump(shown)}', f'"message":{dump(message)}')
        store.redescribe(cause, old, new)
        # Somebody may have erased that run meanwhile, and found no message of it here.
        if run and all(head.state == records.ERASED for head in store.heads([run])):
            errors.add(digest(message))
            return True
    return False


def _example(store: Store, cause: str) -> tuple[str, str]:
    """Its latest run, and that one's message."""
    for head in store.tagged([CAUSE + cause], limit=10):
        record = store.load(head.id)
        for step in assemble(record).run.steps if record else ():
            for found in causes_of(step):
                if found["id"] == cause:
                    return head.id, found["message"]
    return "", ""
