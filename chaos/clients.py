"""What the harness changes in its own Celery apps, which send and look but never wait."""


def as_client(app):
    """Each thread has a result backend of its own, and must call this."""
    if consumer := getattr(app.backend, "result_consumer", None):
        # Nothing here waits for a result, and one that is collected during an outage would
        # stall whichever thread it is collected in, such as the proxy's.
        consumer.consume_from = consumer.cancel_for = lambda task_id: None
    if sessions := getattr(app.backend, "session_manager", None):
        # Outside a pool process Celery makes a new engine for every query, which is slow.
        sessions.forked = True
    return app
