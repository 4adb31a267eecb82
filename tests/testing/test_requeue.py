"""A message that goes back to the broker after a crash can be lost there too."""

from celery import Celery

import failwell
from failwell.context import AppContext
from failwell.testing import Worker


def test_its_record_still_names_the_queue_that_a_stall_is_judged_by():
    app = Celery("shop", broker="memory://", set_as_current=False)
    failwell.install(app)

    @app.task(name="charge", acks_late=True, reject_on_worker_lost=True, shared=False)
    def charge():
        pass

    with Worker(app) as worker:
        worker.lose(charge, process_only=True)
        result = charge.apply_async(queue="payments")
        worker.step()
        run = AppContext.of(app).store.load(failwell.report(result).id)
        [(_, waiting)] = run.open_attempts()
        assert (waiting.state, waiting.destination) == ("requeued", "payments")
