"""Django's connections, and its transactions: a loop's item that was rolled back is not done."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any


def django_connections() -> list[Any]:
    """This thread's database connections, if the task runs under Django."""
    db = sys.modules.get("django.db")
    if db is None or not sys.modules["django.conf"].settings.configured:
        return []
    return list(db.connections.all())


def _close() -> None:
    for connection in django_connections():
        if not connection.in_atomic_block:
            with suppress(Exception):  # It is broken, and so as good as closed.
                connection.close()


@contextmanager
def fresh_connections() -> Iterator[None]:
    """Django closes its connections around each task. Our work outside a task must do the same.

    Left open, one goes stale when the database restarts, and each new pool process inherits it.
    """
    _close()
    try:
        yield
    finally:
        _close()


def after_commit(connections: list[Any], record: Callable[[], object]) -> None:
    """Calls ``record`` once every open transaction has committed; never if one is rolled back."""
    for index, connection in enumerate(connections):
        blocks = connection.atomic_blocks if connection.in_atomic_block else ()
        # The transaction around a Django test never commits, and stands for no transaction.
        if any(not getattr(block, "_from_testcase", False) for block in blocks):
            connection.on_commit(partial(after_commit, connections[index + 1 :], record))
            return
    record()


def rollbacks(connection: Any) -> Counter[int]:
    """How many ``atomic`` blocks it has rolled back, by depth. Django has no signal for that."""
    if "failwell_rollbacks" not in vars(connection):
        counts: Counter[int] = Counter()

        def counted(roll_back: Any, *args: Any, **kwargs: Any) -> Any:
            counts[len(connection.atomic_blocks)] += 1
            return roll_back(*args, **kwargs)

        connection.failwell_rollbacks = counts
        connection.rollback = partial(counted, connection.rollback)
        connection.savepoint_rollback = partial(counted, connection.savepoint_rollback)
    return connection.failwell_rollbacks  # type: ignore[no-any-return]


def rolled_back(connections: list[Any], before: list[dict[int, int]]) -> bool:
    """Whether an item's outermost ``atomic`` was rolled back, by a stop or with no exception."""
    for connection, earlier in zip(connections, before, strict=True):
        depth = len(connection.atomic_blocks)
        if rollbacks(connection)[depth] != earlier.get(depth, 0):
            return True
    return False
