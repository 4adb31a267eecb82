"""A pool process dies before it closes its step, and the journal misses a call about then."""

import os
import threading

from failwell import points
from failwell.engine.step.attempt import Attempt
from failwell.errors import JournalUnavailable
from failwell.store.redis.store import RedisStore
from failwell.store.sql.store import SqlStore
from lab.deaths import before_celerys, die, in_pool_process, lose_a_process_before_closing


def _fail(method, when):
    def fault():
        if when():
            raise JournalUnavailable("cut off")

    for store in (RedisStore, SqlStore):
        before_celerys(store, method, fault)
    # The result is stored first, by itself, as it is whenever the journal is away.
    Attempt.close_by = lambda *_: False


def spooled():
    _fail("update", in_pool_process(lambda: True))
    lose_a_process_before_closing()


def replayed():
    spooled()
    points.arm(
        "before closing", in_pool_process(lambda: (Attempt.current().journal.replay(), die()))
    )


def unread():
    worker = os.getpid(), threading.get_ident()
    _fail("load", lambda: (os.getpid(), threading.get_ident()) == worker)
    lose_a_process_before_closing()


def unrecorded():
    """As when the journal is away, and the spool then goes with its host."""
    real = Attempt.__init__

    def unheard(attempt, *args):
        real(attempt, *args)
        if attempt.id.endswith("-u"):
            attempt.journal = None

    Attempt.__init__ = unheard
