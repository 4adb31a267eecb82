"""What add-ons do around a task, for when failwell acts for a task that is not running."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from failwell.context import AppContext
from failwell.core.marks import SCHEMA
from failwell.engine.containment import Contained


@contextmanager
def schema_of(context: AppContext, request: Mapping[str, Any]) -> Iterator[None]:
    """Enters a step's tenant schema, as tenant-schemas-celery does when the step starts.

    Its own switch cannot be nested, and the signal that calls it would tell others of a start.
    """
    schema = request.get(SCHEMA)
    task: Any = schema and (context.task(request.get("task", "")) or context.app.Task)
    if not hasattr(task, "get_tenant_for_schema"):
        yield
        return
    from django.db import connections

    with ExitStack() as stack:
        for connection in (connections[name] for name in task.get_tenant_databases()):
            if connection.schema_name == schema:
                continue
            before = (connection.tenant, connection.include_public_schema)
            stack.callback(connection.set_tenant, *before)
            # By name first, so that nothing goes to another schema if the tenant cannot be read.
            connection.set_schema(schema)
            if schema != sys.modules["django_tenants.utils"].get_public_schema_name():
                with Contained("find the tenant of", request.get("task"), request.get("id")):
                    connection.set_tenant(task.get_tenant_for_schema(schema))
        yield


def _is(task: Any, module: str, name: str) -> bool:
    return isinstance(task, getattr(sys.modules.get(module), name, ()))


def unlock(task: Any, request: Any, started: bool) -> None:
    """Frees the lock that a task took as it was sent, where its own hook for that will not run."""
    with Contained("free the lock of", request.task, request.id):
        if _is(task, "celery_singleton.singleton", "Singleton"):
            lock = task.generate_lock(task.name, request.args, request.kwargs)
            if task.get_existing_task_id(lock) == request.id:
                task.unlock(lock)
        elif _is(task, "celery_once.tasks", "QueueOnce") and not started:
            task.once_backend.clear_lock(task.get_key(request.args, request.kwargs))
