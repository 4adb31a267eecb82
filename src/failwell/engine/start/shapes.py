"""A result object as a key's hold keeps it: a flat list, since a long chain's nests deeply."""

from graphlib import TopologicalSorter
from typing import TypeAlias

from celery import states
from celery.result import AsyncResult, EagerResult, GroupResult

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.engine import results
from failwell.errors import FailwellError
from failwell.retention.keys import Hold, ResultPart

Result: TypeAlias = AsyncResult | GroupResult


def parts_of(context: AppContext, result: Result) -> list[ResultPart]:
    found, places = [result], {id(result): 0}

    def place(one: Result) -> int:
        if id(one) not in places:
            places[id(one)] = len(found)
            found.append(one)
        return places[id(one)]

    def part(one: Result) -> ResultPart:
        parent = None if one.parent is None else place(one.parent)
        if isinstance(one, GroupResult):
            return str(one.id), parent, [*map(place, one.results)], "", False
        return str(one.id), parent, None, _task_with_backend(context, one), bool(one.ignored)

    return [part(one) for one in found]  # The list grows on the way.


def _task_with_backend(context: AppContext, result: AsyncResult) -> str:
    if result.backend is context.app.backend:
        return ""
    tasks = compat.registry(context.app).items()
    return next((name for name, task in tasks if task.backend is result.backend), "")


def result_of(context: AppContext, hold: Hold) -> Result:
    if not (parts := hold.result):
        error = FailwellError("The run of this key was erased, with its result. Nothing was sent.")
        return EagerResult(hold.run, error, states.REVOKED)
    app, made, order = context.app, dict[int, Result](), TopologicalSorter[int]()
    for at, (_, before, members, *_) in enumerate(parts):
        order.add(at, *(members or ()), *(() if before is None else (before,)))
    for at in order.static_order():
        name, before, members, task, ignored = parts[at]
        parent = None if before is None else made[before]
        if members is None:
            backend = results.backend_for(context, task)
            made[at] = app.AsyncResult(name, backend=backend, parent=parent)
            made[at].ignored = ignored
        else:
            made[at] = app.GroupResult(name, [made[one] for one in members], parent)
    return made[0]
