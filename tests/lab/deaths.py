"""Strikes or watches this process at a moment too short to hit from outside."""

import gc
import os
import signal
import sys

from billiard.pool import SIG_SOFT_TIMEOUT, ApplyResult
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend
from celery.canvas import Signature
from celery.result import ResultSet
from celery.signals import before_task_publish
from celery.worker.control import control_command
from celery.worker.state import active_requests

from failwell.actions import finish, postponing, results, resume, running
from failwell.actions.attempt import Attempt
from failwell.errors import JournalUnavailable
from failwell.hooks.worker import Keeper
from failwell.journal.redis import RedisStore

#: What to watch, and whether it gets to run first.
MOMENTS = {
    "before closing": (Attempt, "_closing", False),
    "before finishing": (finish, "finish", False),
    "before sending": (finish, "send_handlers", False),
    "after sending": (Signature, "apply_async", True),
    "while polling": (ResultSet, "ready", False),
    "before preparing": (resume._Job, "_prepare", False),
    "after one message": (resume, "republish", True),
}


def die_at(moment):
    owner, name, runs_first = MOMENTS[moment]
    real = getattr(owner, name)

    def deadly(*args, **kwargs):
        if runs_first:
            real(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, deadly)


def lose_a_process_at(owner, name):
    """A pool process, and not the worker, which does the same in its place."""
    real, worker = getattr(owner, name), os.getpid()

    def deadly(*args, **kwargs):
        if os.getpid() != worker:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    setattr(owner, name, deadly)


def lose_a_process_before_closing():
    lose_a_process_at(Attempt, "_closing")


def lose_a_process_in_a_join():
    lose_a_process_at(RedisBackend, "_unpack_chord_result")


def pause_before_sending():
    """Stops this process once, when it has made sure that it may go on."""
    real = Signature.apply_async

    def pausing(*args, **kwargs):
        Signature.apply_async = real
        os.kill(os.getpid(), signal.SIGSTOP)
        return real(*args, **kwargs)

    Signature.apply_async = pausing


def fail_a_polls_first_store():
    """As when the result backend goes away just as a poll finds that its chord has failed."""
    real = results.store_all

    def failing(*args, **kwargs):
        if Attempt.current().name != "celery.chord_unlock":
            return real(*args, **kwargs)
        results.store_all = real
        raise ConnectionError("the result backend is away")

    results.store_all = failing


def lose_a_reapers_answer():
    """The first takeover reaches the journal, but its answer does not come back."""
    real = RedisStore.seize

    def unanswered(*args, **kwargs):
        RedisStore.seize = real
        real(*args, **kwargs)
        print("An answer was lost.", file=sys.__stdout__, flush=True)
        raise JournalUnavailable("no answer")

    RedisStore.seize = unanswered


def hang_after_settling():
    """Its worker still counts the task as running."""
    running.run_hooks = lambda *args: signal.pause()


def run_out_of_time_storing_retry():
    """The pool's soft time limit strikes while a slow result backend is given RETRY."""
    real = Backend.store_result

    def slow(self, task_id, result, state, *args, **kwargs):
        if state == "RETRY":
            os.kill(os.getpid(), SIG_SOFT_TIMEOUT)
        return real(self, task_id, result, state, *args, **kwargs)

    Backend.store_result = slow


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
    postponing.BROKER_PATIENCE = postponing.LATER // 2


def never_collect():
    """As in the long time between two full collections."""
    gc.disable()


def never_beat():
    """As in the time between two beats."""
    Keeper._beat_once = lambda self: None


def miss_the_first_start():
    """As when the worker learns of a process's death before it has read that process's word."""
    real = ApplyResult._ack

    def missed(*args, **kwargs):
        ApplyResult._ack = real

    ApplyResult._ack = missed
