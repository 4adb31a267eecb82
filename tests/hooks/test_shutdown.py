"""A shutdown ends and loses nothing, whatever the worker's main process was doing."""

import signal

import pytest
import redis

from lab import Lab
from support import wait_for

pytestmark = pytest.mark.worker

UNHURRIED = {"lab_mishap": "never_hurry_a_shutdown"}


@pytest.fixture
def lab(servers):
    with Lab(*servers("redis")) as lab:
        yield lab


def test_one_that_interrupts_a_time_limit_lets_the_process_be_killed(lab):
    case, worker = lab.case(), lab.worker(settings=UNHURRIED, concurrency=1)
    step = case.step("X", "hang").set(time_limit=0.5)
    result = step.on_error(case.errback(gate="go")).delay()
    case.wait("errback")  # In the main process, which kills the other only afterwards.
    worker.signal(signal.SIGQUIT)
    case.open()
    wait_for(lambda: not worker.alive())
    assert (lab.report(result).state, len(case.events("errback"))) == ("failed", 1)


def test_one_does_not_wait_long_for_a_main_process_that_is_stuck(lab):
    case = lab.case()
    worker = lab.worker(settings={"lab_mishap": "get_stuck_receiving"}, concurrency=1)
    case.step("sticky").delay()
    wait_for(lambda: "Cold shutdown" in worker.log())
    assert case.events("start") == []


def test_one_does_not_wait_for_a_loop_that_a_warm_shutdown_has_ended(lab):
    case, worker = lab.case(), lab.worker(settings=UNHURRIED, concurrency=1)
    case.step("X", "hang").set(time_limit=0.5).on_error(case.errback(gate="go")).delay()
    case.wait("errback")
    worker.signal(signal.SIGTERM)
    worker.signal(signal.SIGQUIT)
    case.open()
    wait_for(lambda: not worker.alive())
    assert "Cold shutdown" in worker.log()


@pytest.mark.expects_log("Requeuing undeliverable")
def test_a_warm_one_hands_back_a_message_that_came_as_it_began(lab):
    """Or it would be nowhere until the last task had ended, and a kill would lose it."""
    settings = {"worker_prefetch_multiplier": 4, "lab_mishap": "send_as_it_stops"}
    settings["broker_transport_options"] = {"polling_interval": 60}
    case, worker = lab.case(), lab.worker(settings=settings, concurrency=1)
    case.step("X", gate="go").delay()
    case.wait_started("X")
    with redis.Redis.from_url(lab.settings["broker_url"]) as broker:
        worker.signal(signal.SIGTERM)
        wait_for(lambda: broker.llen("celery"))
    assert worker.alive()
    assert case.names("done") == []


def test_a_retry_sends_the_worker_only_the_frames_of_plain_celery(lab):
    """With ours it would overflow the pipe, where a shutdown could cut it off half-way."""
    case, worker = lab.case(), lab.worker(settings=UNHURRIED, concurrency=1)
    case.step("X", "retry_once").delay().get(timeout=30)
    [frames] = [line for line in worker.log().splitlines() if line.startswith("Frames:")]
    assert "lab.tasks" in frames
    assert "failwell" not in frames


def test_a_pool_process_that_is_starting_holds_no_signal_back(lab):
    """Celery ignores it there. Passed on later, it would end the process in a task."""
    settings = {"lab_mishap": "quit_each_new_process", "worker_max_tasks_per_child": 1}
    case, worker = lab.case(), lab.worker(settings=settings, concurrency=1)
    case.step("X").delay().get(timeout=30)
    wait_for(lambda: worker.log().count("Held back:") >= 2)
    assert "Held back: 1" not in worker.log()
