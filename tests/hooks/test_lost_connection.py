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
        disconnect(broker, worker, unacked=0)
        os.kill(task["worker_pid"], signal.SIGKILL)
        assert case.states(lab.ended(result, 30)) == {"X": "lost"}


def hand_to_a_frozen_process(case, step):
    lab = case.lab
    worker = lab.worker(concurrency=1, settings={"worker_prefetch_multiplier": 4})
    case.step("first").delay().get(timeout=30)
    wait_for(lambda: [*active(lab).values()] == [[]])
    [process] = lab.processes(worker)
    os.kill(process, signal.SIGSTOP)
    result = step.delay()
    wait_for(lambda: jobs_written(lab) == [2])
    return worker, process, result


def test_a_step_that_its_process_had_yet_to_accept_keeps_its_time_limit(redis_server):
    with Redis() as broker, Lab(broker.url, redis_server.fresh()) as lab:
        case = lab.case()
        step = case.step("X", "hang").set(time_limit=3)
        worker, process, result = hand_to_a_frozen_process(case, step)
        disconnect(broker, worker, unacked=1)
        os.kill(process, signal.SIGCONT)
        assert lab.ended(result, 30).cause.error.type == "TimeLimitExceeded"
        assert case.step("next").delay().get(timeout=30) == "next()"
        assert case.names("start") == ["X", "first", "next"]


def disconnect(broker, worker, unacked):
    with redis.Redis.from_url(broker.url) as client:
        # A worker that is not asking for a message would not notice.
        wait_for(lambda: client.hlen("unacked") == unacked and client.info()["blocked_clients"])
        client.client_kill_filter(_type="normal")
    wait_for(lambda: worker.log().count("Connected to redis") > 1)


def jobs_written(lab):
    workers = lab.app.control.inspect(limit=1).stats() or {}
    return [one["pool"]["writes"]["total"] for one in workers.values()]


def active(lab):
    return lab.app.control.inspect(limit=1).active() or {}
