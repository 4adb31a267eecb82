"""Strikes or watches this process at a moment too short to hit from outside."""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
from functools import partial
from importlib import import_module
from pathlib import Path
from traceback import walk_tb

import billiard
from billiard.pool import SIG_SOFT_TIMEOUT, ApplyResult
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend
from celery.result import ResultSet
from celery.signals import (
    after_task_publish,
    before_task_publish,
    task_received,
    worker_process_init,
)
from celery.worker.consumer import Consumer
from celery.worker.control import control_command
from celery.worker.request import Request
from celery.worker.state import active_requests

from failwell import points
from failwell.adapters import pools, shutdown
from failwell.engine.step import deferring
from failwell.engine.step.attempt import Attempt
from failwell.errors import JournalUnavailable
from failwell.store.redis.store import RedisStore
from lab.diary import Diary


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(point):
    points.arm(point, die)


def once_at(point, fault):
    def strike():
        points.disarm(point)
        fault()

    points.arm(point, strike)


def in_pool_process(fault):
    """Not in the worker, which does the same in a dead process's place."""
    worker = os.getpid()
    return lambda: os.getpid() != worker and fault()


def before_celerys(owner, name, fault):
    """For a moment inside Celery, where failwell can name no point."""
    real = getattr(owner, name)

    def struck(*args, **kwargs):
        fault()
        return real(*args, **kwargs)

    setattr(owner, name, struck)


def lose_a_process_before_closing():
    points.arm("before closing", in_pool_process(die))


def lose_one_process_after_publishing():
    """Its successor in the pool finds the flag."""
    flag = Path(json.loads(os.environ["LAB"])["folder"]) / f"lost.{os.getpid()}"

    def strike():
        if not flag.exists():
            flag.touch()
            die()

    points.arm("after publishing", in_pool_process(strike))


def die_while_polling():
    before_celerys(ResultSet, "ready", die)


def lose_a_process_in_a_join():
    before_celerys(RedisBackend, "_unpack_chord_result", in_pool_process(die))


def break_bookkeeping():
    """Each of these raises once for every flag of its name that the test sets."""
    folder = Path(json.loads(os.environ["LAB"])["folder"])

    def fault(point):
        with contextlib.suppress(FileNotFoundError):
            (folder / f"break.{point}").unlink()
            raise TypeError(f"a fault of our own {point}")

    for point in ("before claiming", "before ticketing", "after publishing", "before closing"):
        points.arm(point, partial(fault, point))


def pause_before_sending():
    """Stops this process once, when it has made sure that it may go on."""
    once_at("before ticketing", lambda: os.kill(os.getpid(), signal.SIGSTOP))


def pause_before_storing():
    """Stops this process when it has won the right to end its step."""
    link = import_module("failwell.store.sql.link")  # Other workers may have no SQLAlchemy.

    def pause():
        # Another thread that stopped in a transaction would lock everybody out of a SQLite file.
        with link._sqlite_turn:
            os.kill(os.getpid(), signal.SIGSTOP)

    before_celerys(Backend, "store_result", pause)


def stand_still_where_asked():
    """A step waits for a flag at the moment that its argument ``still`` names, as if frozen.

    One with the argument ``due`` does not claim its start before the flag of that name is set.
    """
    diary = Diary(json.loads(os.environ["LAB"])["folder"])

    def reach(moment):
        attempt = Attempt.current()
        given = attempt.delivery.request["kwargs"] if attempt else {}
        if given.get("still") == moment and not attempt.record.attempt_number:
            diary.write(given["case"], "still")
            diary.wait_until_set(given["case"], "wake")

    def sent(headers, **_):
        reach("after sending " + headers["id"].rpartition("-")[2])

    def claim(attempt, waiting=False, spool=True):
        given = attempt.delivery.request["kwargs"]
        if "due" in given and not waiting:
            diary.wait_until_set(given["case"], given["due"])
        return real(attempt, waiting, spool)

    real, Attempt.claim = Attempt.claim, claim
    before_celerys(Backend, "mark_as_done", partial(reach, "before storing"))
    points.arm("before closing", partial(reach, "before closing"))
    after_task_publish.connect(sent, weak=False)


def hang_in_joins():
    """Just after a chord's last member is counted, whether the chord has failed or not."""

    def hang():
        print("It hangs in a join.", file=sys.__stdout__, flush=True)
        signal.pause()

    for point in ("before failing a chord", "before ticketing"):
        points.arm(point, in_pool_process(hang))


def lose_a_process_failing_an_outer_chord():
    """It has failed the inner chord, and is counted as the outer one's last member."""
    point = "before failing a chord"
    points.arm(point, in_pool_process(lambda: die_at(point)))


def fail_a_polls_first_store():
    """As when the result backend goes away just as a poll finds that its chord has failed."""

    def failing():
        raise ConnectionError("the result backend is away")

    once_at("before failing a chord", failing)


def fail_a_read_after_taking_over():
    """As when the journal goes away again just as a worker has taken up a job."""

    def away(store, *_):
        kind.load = real
        print("A read failed.", file=sys.__stdout__, flush=True)
        raise JournalUnavailable("away again")

    kind, real = RedisStore, RedisStore.load
    once_at("after taking over", lambda: setattr(kind, "load", away))


def fail_reads_of_results():
    def away(*_):
        raise ConnectionError("the result backend is away")

    RedisBackend.get = away


def lose_a_rescuers_answer():
    """The first takeover reaches the journal, but its answer does not come back."""

    def unanswered():
        print("An answer was lost.", file=sys.__stdout__, flush=True)
        raise JournalUnavailable("no answer")

    once_at("after taking over", unanswered)


def hang_after_settling():
    """Its worker still counts the task as running."""
    points.arm("before hooks", signal.pause)


def never_hurry_a_shutdown():
    """And shows whose frames each failure brings the worker."""

    def show(request, einfo, *args, **options):
        modules = [frame.f_globals["__name__"] for frame, _ in walk_tb(einfo.tb)]
        print("Frames:", *modules, file=sys.__stdout__, flush=True)
        return real(request, einfo, *args, **options)

    shutdown.PATIENCE, real, Request.on_failure = 3600, Request.on_failure, show


def get_stuck_receiving():
    def stick(request, **_):
        if request.kwargs["name"] == "sticky":
            os.kill(os.getpid(), signal.SIGQUIT)
            threading.Event().wait()

    shutdown.PATIENCE = 0.1
    task_received.connect(stick, weak=False)


def send_as_it_stops():
    """When its loop has ended, and its last request for a message is still with Redis."""
    real = Consumer.stop

    def stop(self):
        self.app.send_task("lab.step")
        real(self)

    Consumer.stop = stop


def quit_each_new_process():
    """Before billiard has given it signal handlers of its own."""

    def quit_now(**_):
        signal.raise_signal(signal.SIGQUIT)
        timers = sum(isinstance(one, threading.Timer) for one in threading.enumerate())
        print("Held back:", timers, file=sys.__stdout__, flush=True)

    worker_process_init.connect(quit_now, weak=False)


def run_out_of_time_storing_retry():
    """The pool's soft time limit strikes while a slow result backend is given RETRY."""
    real = Backend.store_result

    def slow(self, task_id, result, state, *args, **kwargs):
        if state == "RETRY":
            os.kill(os.getpid(), SIG_SOFT_TIMEOUT)
        return real(self, task_id, result, state, *args, **kwargs)

    Backend.store_result = slow


def run_out_of_time_passing_failures_on():
    """The pool's soft time limit strikes as each failure is stored."""
    real = Backend.store_result

    def slow(self, task_id, result, state, *args, **kwargs):
        if state == "FAILURE":
            strike()
        return real(self, task_id, result, state, *args, **kwargs)

    strike = in_pool_process(partial(signal.raise_signal, SIG_SOFT_TIMEOUT))
    Backend.store_result = slow


def run_out_of_patience_with_errbacks():
    """The same, and the limit is due again once an errback has begun."""
    diary, real = Diary(json.loads(os.environ["LAB"])["folder"]), threading.Timer.run

    def run(timer):
        if timer.interval == pools.SOFT_LIMIT_WAITS:
            diary.wait_until_set("errback", "begun")
            timer.interval = 0
        real(timer)

    threading.Timer.run = run
    run_out_of_time_passing_failures_on()


def terminate_on_command():
    """As when a terminate for one task reaches a process that has gone on to the next."""

    @control_command()
    def strike(state):
        for request in list(active_requests):
            state.consumer.pool.terminate_job(request.worker_pid, signal.SIGKILL)


def watch_declarations():
    def show(headers, declare, **_):
        print(f"{headers['id']} declares {[one.name for one in declare]}", file=sys.__stdout__)
        sys.__stdout__.flush()

    before_task_publish.connect(show, weak=False)


def lose_patience_early():
    """As after five minutes without a broker."""
    deferring.BROKER_PATIENCE = deferring.MIN_DELAY // 2


def spawn_by_default():
    """As on macOS."""
    os.environ["FORKED_BY_MULTIPROCESSING"] = "1"
    billiard.forking_enable(False)
    billiard.set_start_method("spawn", force=True)


def never_collect():
    """As in the long time between two full collections."""
    gc.disable()


def never_beat():
    """As in the time between two beats."""
    points.arm("before beating", threading.Event().wait)


def miss_the_first_start():
    """As when the worker learns of a process's death before it has read that process's word."""
    real = ApplyResult._ack

    def missed(*args, **kwargs):
        ApplyResult._ack = real

    ApplyResult._ack = missed


def lose_a_process_as_the_servers_go():
    """It has passed its result on. Until the test's flag, the worker cannot read that."""
    folder, real = Path(json.loads(os.environ["LAB"])["folder"]), RedisBackend.get
    worker = os.getpid()

    def get(*args):
        if os.getpid() == worker and not (folder / "back").exists():
            raise ConnectionError("the result backend is away")
        return real(*args)

    RedisBackend.get = get
    lose_a_process_before_closing()
