"""What tenant-schemas-celery, celery-singleton and celery-once do around a task."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from celery import Task
from celery.app.task import Context


@contextmanager
def in_schema(
    task: Task, schema: str, contained: AbstractContextManager[None, bool]
) -> Iterator[None]:
    """Enters a tenant's schema, as tenant-schemas-celery does when a task starts.

    Its own switch cannot be nested, and the signal that calls it would tell others of a start.
    ``contained`` goes around the reading of the tenant.
    """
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
                with contained:
                    connection.set_tenant(task.get_tenant_for_schema(schema))
        yield


def _is(task: Task, module: str, name: str) -> bool:
    return isinstance(task, getattr(sys.modules.get(module), name, ()))


def unlock(task: Task, request: Context, started: bool) -> None:
    if _is(task, "celery_singleton.singleton", "Singleton"):
        lock = task.generate_lock(task.name, request.args, request.kwargs)
        if task.get_existing_task_id(lock) == request.id:
            task.unlock(lock)
    elif _is(task, "celery_once.tasks", "QueueOnce") and not started:
        task.once_backend.clear_lock(task.get_key(request.args, request.kwargs))
