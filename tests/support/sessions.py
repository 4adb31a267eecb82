"""Before Celery 5.5, all the database backends of a process share one manager of sessions."""


def sessions_of(backend):
    """``None`` for any other backend."""
    if hasattr(backend, "ResultSession"):
        return getattr(backend, "session_manager", None) or backend.ResultSession.__defaults__[0]
    return None


def make_tables_in_every_database():
    """It would make them only in the first, and the tests use many."""
    # Not above: the lab's workers import this module, and some have no SQLAlchemy.
    from celery.backends.database import DatabaseBackend

    [shared] = DatabaseBackend.ResultSession.__defaults__
    if shared is None:
        return
    plain, known = shared.session_factory, set()

    def session_factory(dburi, **options):
        shared.prepared = dburi in known
        session = plain(dburi, **options)
        known.add(dburi)
        return session

    shared.session_factory = session_factory
