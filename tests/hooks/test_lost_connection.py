"""A prefork worker still watches the tasks that were running when it lost its broker."""

import os
import signal

import pytest
import redis

from lab import Lab
from support import Redis, wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log("is lost")]


def test_a_pool_process_that_dies_afterwards_is_noticed(redis_server):
    with Redis() as broker, Lab(broker.url, redis_server.fresh()) as lab:
        case, worker = lab.case(), lab.worker(concurrency=1)
        result = case.step("X", gate="go").delay()
        [[task]] = wait_for(lambda: [*filter(None, active(lab).values())])
        with redis.Redis.from_url(broker.url) as client:
            # A worker that is not asking for a message would not notice.
            wait_for(lambda: not client.exists("unacked") and client.info()["blocked_clients"])
            client.client_kill_filter(_type="normal")
        wait_for(lambda: worker.log().count("Connected to redis") > 1)
        os.kill(task["worker_pid"], signal.SIGKILL)
        assert case.states(lab.ended(result, 30)) == {"X": "lost"}


def active(lab):
    return lab.app.control.inspect(limit=1).active() or {}
