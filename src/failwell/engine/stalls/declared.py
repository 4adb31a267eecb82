"""Tells a sender that has not imported a task whether it may save that task's messages.

Workers say which of their tasks are resumable. One that none has named may not be.
"""

import json
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from failwell.context import AppContext
from failwell.core.records import dump
from failwell.core.ticket import digest
from failwell.store.guard import Journal
from failwell.store.interface import Swap

#: In seconds: for how long a sender goes by what it has read, and a worker by what it has written.
EVERY = 60.0
_MEMO = ("tasks", "resumable")

_read: WeakKeyDictionary[Journal, tuple[float, dict[str, bool]]] = WeakKeyDictionary()


def _load(text: str) -> dict[str, bool]:
    with suppress(ValueError, AttributeError):
        return {name: said is True for name, said in json.loads(text).items()}
    return {}


def declare(context: AppContext, afresh: bool) -> bool:
    """Only a worker that has just started overrules the others, since it has the newest code.

    False if another has written at the same moment.
    """
    before = _load(stored := context.store.memo(*_MEMO))
    tasks = [*context.app.tasks.items()]
    own = {digest(name): bool(getattr(task, "resumable", True)) for name, task in tasks}
    after = before | own if afresh else own | before
    return after == before or all(context.store.swap_memos([Swap(*_MEMO, stored, dump(after))]))


def is_resumable(context: AppContext, task: str) -> bool:
    if (journal := context.journal) is None:
        return False
    until, known = _read.get(journal, (0.0, {}))
    if time.monotonic() >= until:
        if (stored := journal.ask(lambda store: store.memo(*_MEMO), reads=True)) is None:
            return False
        _read[journal] = until, known = time.monotonic() + EVERY, _load(stored)
    return known.get(digest(task), False)
