"""A deferred ending goes to any worker when it is due, and from that one only if it is dead."""

from contextlib import closing
from dataclasses import replace

from celery import Celery

import failwell
from failwell.context import AppContext
from failwell.maintenance.liveness import LivenessCheck
from failwell.maintenance.rescuer import Rescuer
from failwell.store.locate import presence
from support.journals import claim, next_millisecond, row


def pay():
    pass


def test_a_job_stays_with_a_worker_that_is_only_paused(redis_server):
    url = redis_server.fresh()
    with Celery("shop", broker=url, backend=url, set_as_current=False) as app:
        failwell.install(app)
        app.task(name="shop.pay", shared=False, lazy=False)(pay)
        context = AppContext.of(app)
        store, deferred = context.store, row("a", "running", unsettled="ending")
        for run in ("handed-over", "taken"):
            store.claim(replace(claim(run, owner="nobody.0", lease=0), record=deferred))
        store.begin_ending("taken", "a", 0, "paused.1", 0, "nobody.0", fence=False)
        next_millisecond(store)

        with closing(presence(context.journal.location, store, "shop", "watcher")) as line:
            line.keep()
            liveness = LivenessCheck(store, line, context.settings.lease, int)
            Rescuer(context, liveness).run(lambda: True, bool)

        assert store.load("handed-over").step_states["a"].owner.startswith(context.worker.id)
        assert store.load("taken").step_states["a"].owner == "paused.1"
