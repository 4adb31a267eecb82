"""A worker for tests: it runs in the test's own thread, with no server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from failwell.testing.agenda import Endless
    from failwell.testing.faults import Call
    from failwell.testing.worker import Worker

__all__ = ["Call", "Endless", "Worker"]

# Names load on first use, because every pytest run imports this package for its plugin.
_HOMES = {"Call": "faults", "Endless": "agenda", "Worker": "worker"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'failwell.testing' has no attribute {name!r}")
    from failwell.store.locate import sql_lacks

    if lack := sql_lacks():
        raise ImportError(f"failwell.testing keeps its journal in SQLite, so it {lack}")
    return getattr(import_module(f"failwell.testing.{_HOMES[name]}"), name)
