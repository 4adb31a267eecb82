"""The sessions of Celery's database backend, in a process that uses many databases."""


def sessions_of(backend):
    """``None`` for any other backend."""
    if hasattr(backend, "session_manager") or not hasattr(backend, "ResultSession"):
        return getattr(backend, "session_manager", None)
    # Before Celery 5.5 a process has one manager, which makes tables in its first database only.
    [sessions] = backend.ResultSession.__defaults__
    sessions.prepared = False
    backend.ResultSession().close()
    return sessions
