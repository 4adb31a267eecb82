"""What add-ons do around a task, for when failwell acts for a task that is not running."""

from contextlib import AbstractContextManager, nullcontext

from celery import Task
from celery.app.task import Context

from failwell.adapters import addons
from failwell.context import AppContext
from failwell.core.canvas import Request
from failwell.core.marks import SCHEMA
from failwell.engine.containment import Contained


def schema_of(context: AppContext, request: Request) -> AbstractContextManager[None]:
    if not (schema := request.get(SCHEMA)):
        return nullcontext()
    task = context.task(name := request.get("task", "")) or context.app.Task
    return addons.in_schema(task, schema, Contained("find the tenant of", name, request.get("id")))


def unlock(task: Task | None, request: Context, started: bool) -> None:
    """Frees the lock that a task took as it was sent, where its own hook for that will not run."""
    with Contained("free the lock of", request.task, request.id):
        addons.unlock(task, request, started)
