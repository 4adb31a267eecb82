"""What differs by result backend. A new kind is a subclass of ``Results``, named in ``_KINDS``."""

from celery.backends.base import Backend
from kombu.utils.imports import symbol_by_name

from failwell.adapters.results.base import CountingCache, Results

#: By name, since each may import a driver that only its own backend's users have.
_KINDS = {
    "celery.backends.redis.RedisBackend": "redis:RedisResults",
    "celery.backends.database.DatabaseBackend": "sqlalchemy:SqlAlchemyResults",
    "django_celery_results.backends.database.DatabaseBackend": "django:DjangoResults",
    "celery.backends.rpc.RPCBackend": "base:Unreadable",
    "celery.backends.base.DisabledBackend": "base:Disabled",
}


def results_in(backend: Backend) -> Results:
    """A backend's adapter, which is chosen once."""
    adapter: Results | None = vars(backend).get("failwell_results")
    if adapter is None:
        adapter = backend.failwell_results = _kind_of(backend)(backend)
    return adapter


def _kind_of(backend: Backend) -> type[Results]:
    for base in backend.__class__.__mro__:
        if name := _KINDS.get(f"{base.__module__}.{base.__name__}"):
            kind: type[Results] = symbol_by_name(f"{__name__}.{name}")
            return kind
    return CountingCache if getattr(backend, "implements_incr", False) else Results
