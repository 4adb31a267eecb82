"""A result object as a key's hold keeps it: a flat list, since a long chain's nests deeply."""

from typing import TypeAlias

from celery.result import AsyncResult, GroupResult

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.engine import results
from failwell.retention.keys import ResultPart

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
            return str(one.id), parent, [*map(place, one.results)], ""
        return str(one.id), parent, None, _task_with_backend(context, one)

    return [part(one) for one in found]  # The list grows on the way.


def _task_with_backend(context: AppContext, result: AsyncResult) -> str:
    if result.backend is context.app.backend:
        return ""
    tasks = compat.registry(context.app).items()
    return next((name for name, task in tasks if task.backend is result.backend), "")


def result_of(context: AppContext, parts: list[ResultPart]) -> Result:
    made: dict[int, Result] = {}

    def make(place: int) -> Result:
        name, _, members, task = parts[place]
        if place not in made and members is None:
            made[place] = context.app.AsyncResult(name, backend=results.backend_for(context, task))
        elif place not in made:
            made[place] = context.app.GroupResult(name, [*map(make, members or ())])
        return made[place]

    for place, (_, parent, _, _) in enumerate(parts):
        make(place).parent = None if parent is None else make(parent)
    return made[0]
