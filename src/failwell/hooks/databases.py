"""Django closes its connections around each task. Our work outside a task must do the same.

Left open, one goes stale when the database restarts, and each new pool process inherits it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from failwell.adapters.transactions import django_connections


def _close() -> None:
    for connection in django_connections():
        if not connection.in_atomic_block:
            with suppress(Exception):  # It is broken, and so as good as closed.
                connection.close()


@contextmanager
def fresh_connections() -> Iterator[None]:
    _close()
    try:
        yield
    finally:
        _close()
