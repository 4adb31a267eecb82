"""What a pool throws into a task, as opposed to what the task's own code raises."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any
from weakref import WeakSet

from billiard.pool import SIG_SOFT_TIMEOUT, soft_timeout_sighandler
from celery.exceptions import WorkerShutdown, WorkerTerminate

from failwell.adapters import compat

#: In seconds. Then it strikes after all, since an errback or a server may hang.
SOFT_LIMIT_WAITS = 5
_GREEN_POOLS = ("celery.concurrency.gevent", "celery.concurrency.eventlet")
#: The greenlets that their pool has been told to kill.
_killed: WeakSet[Any] = WeakSet()


def watch(pool: Any) -> None:
    """Once the pool has started, which a worker may have it do before or after our own step."""
    start = pool.start

    def start_watched() -> None:
        start()
        watch(pool)

    if pool.active:
        _note_kills(pool)
        _keep_running_jobs(pool)
    else:
        vars(pool)["start"] = start_watched


def _note_kills(pool: Any) -> None:
    """A green pool ends a task with the same ``GreenletExit`` that the task could raise."""
    if (running := getattr(pool, "_pool_map", None)) is None:
        return
    terminate = pool.terminate_job

    def terminate_job(pid: int, *args: Any, **options: Any) -> Any:
        if pid in running:
            _killed.add(running[pid])
        return terminate(pid, *args, **options)

    vars(pool)["terminate_job"] = terminate_job


def _keep_running_jobs(pool: Any) -> None:
    """At a reconnect or a shutdown, a prefork pool forgets jobs that run all the same.

    Those are the ones that a process has been given and has yet to accept, and before Celery 5.6.3
    all. Nothing would time them out or notice their death, and the next would queue up behind them.
    """
    inner: Any = getattr(pool, "_pool", None)
    if not hasattr(inner, "_busy_workers"):
        return
    jobs = inner._cache

    def flush() -> None:
        unsent, busy = set(inner.outbound_buffer), set(inner._busy_workers)
        # Now, since the flush may give a dead process's jobs and pipes to a new one.
        given = [(job, job._write_to) for job in jobs.values() if job not in unsent]
        inner.flush()  # Which completes any write that has begun.
        for job, process in given:
            alive = process and process._is_alive()
            if (alive or job._accepted) and not job.ready():
                jobs[job._job] = job
                if alive and process.inqW_fd in busy:
                    inner._busy_workers.add(process.inqW_fd)

    vars(pool)["flush"] = flush


def has_jobs(pool: Any) -> bool:
    """Of a prefork pool, also one that the worker does not yet count as active."""
    return bool(getattr(getattr(pool, "_pool", None), "_cache", None))


def is_theirs(error: BaseException) -> bool:
    """Whether the pool or the worker must see this exception, which is no ``Exception``."""
    if isinstance(error, Exception):
        return False
    if isinstance(error, SystemExit) and compat.pool_told_us_to_exit():
        return True
    # Signals are handled there alone, and an exit from any other thread is ignored.
    main = threading.current_thread() is threading.main_thread()
    if isinstance(error, KeyboardInterrupt):
        # A worker has its own handler. In a test, this is Ctrl-C.
        return main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    # A green pool runs its tasks in the main thread, though its patches say otherwise.
    green = _green_frames()
    if isinstance(error, WorkerShutdown | WorkerTerminate):
        return main or bool(green)
    if green and isinstance(error, sys.modules["greenlet"].GreenletExit):
        return sys.modules["greenlet"].getcurrent() in _killed
    limit = green.get("apply_timeout", {}).get("timeout")
    return limit is not None and getattr(error, "seconds", None) == limit


def _green_frames() -> dict[str, Any]:
    """The variables of each function of a green pool that the caller runs in."""
    if sys.modules.keys().isdisjoint(_GREEN_POOLS):
        return {}
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return {
        frame.f_code.co_name: frame.f_locals
        for frame in frames
        if frame.f_globals.get("__name__") in _GREEN_POOLS
    }


@contextmanager
def holding_soft_limit(own: bool) -> Iterator[None]:
    """While a failure is passed on, where the limit would cost the errbacks their call.

    It comes then if a step fails just before it, or in a warm shutdown, as Celery sends it twice.
    If the block ends in time the limit is dropped, so this is only for the process's ``own`` step:
    a task that cancels another run goes on afterwards.
    """
    main, timers = threading.main_thread(), list[threading.Timer]()
    armed = SIG_SOFT_TIMEOUT and signal.getsignal(SIG_SOFT_TIMEOUT) is soft_timeout_sighandler
    if not (own and armed and threading.current_thread() is main):
        yield
        return
    overdue = over = False

    def strike() -> None:
        nonlocal overdue
        overdue = True
        signal.pthread_kill(main.ident or 0, SIG_SOFT_TIMEOUT)

    def hold(number: int, frame: FrameType | None) -> None:
        if overdue and not over:
            soft_timeout_sighandler(number, frame)
        if not (timers or over):
            timers.append(threading.Timer(SOFT_LIMIT_WAITS, strike))
            timers[0].daemon = True
            timers[0].start()

    signal.signal(SIG_SOFT_TIMEOUT, hold)
    try:
        yield
    finally:
        over = True
        # Or its signal could hit the next task.
        for timer in timers:
            timer.cancel()
            timer.join()
        signal.signal(SIG_SOFT_TIMEOUT, soft_timeout_sighandler)
