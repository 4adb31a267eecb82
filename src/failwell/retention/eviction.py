"""What gives way when the journal is full. Whole runs go, and those that matter least go first."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from json import loads

from failwell.context import AppContext
from failwell.core import records
from failwell.core import ticket as tickets
from failwell.core.records import Record
from failwell.retention.tombstones import TombstoneMaker
from failwell.store.interface import DISMISSED, STATE, UNSUCCESSFUL, Store, Usage

#: Runs seen to in one operation: few enough not to hold up a Redis that is also the broker.
BATCH = 200
SUCCEEDED, RUNNING, FAILED = (STATE + state for state in ("succeeded", "running", "failed"))
#: What is left of erased runs.
STUBS = STATE + records.ERASED
ROLLED_BACK = STATE + "rolled_back"
#: The order in which unsuccessful runs go.
ORDER = (ROLLED_BACK, DISMISSED, STATE + "stopped", STATE + "cancelled", STATE + "partial", FAILED)

# Shares of the budget. Successful runs make way for the messages that wait on workers; those are
# no longer noted before any other run has to go; and the last tenth is for what comes between
# two prunings.
FOR_SUCCESSES, FOR_WAITING, FOR_ALL = 0.7, 0.8, 0.9
#: Running runs push out unsuccessful ones only to get this much.
FOR_RUNNING = 0.25

_WELL = ("queued", "waiting", "succeeded", "retried", "replaced", "handed", "requeued")


def all_upgraded(store: Store) -> bool:
    """An older worker can neither resume a packed run nor see a tombstone."""
    for info in store.workers().values():
        with suppress(ValueError, TypeError):
            if "presence" not in loads(info):
                return False
    return True


def cap_count(store: Store, cap: int, tombstones_of: TombstoneMaker) -> Counter[str]:
    """Says how many unsuccessful runs went, by tag."""
    dropped: Counter[str] = Counter()
    for tag in ORDER:
        [total], [own] = store.count([UNSUCCESSFUL, tag])
        if total <= cap:
            break
        # By what is to stay, since another worker may be doing the same.
        dropped[tag] = trim(store, tag, max(0, own - (total - cap)), None, tombstones_of)
    if dropped[FAILED]:
        store.add_losses(dropped[FAILED])
    return dropped


def trim(
    store: Store, tag: str, keep: int | None, age: int | None, tombstones_of: TombstoneMaker
) -> int:
    total = 0
    while True:
        total += (dropped := store.trim(tag, keep, age, BATCH, tombstones_of))
        if dropped < BATCH:
            return total


def make_room(
    context: AppContext,
    store: Store,
    patience: float = 0.1,
    tombstones_of: TombstoneMaker | None = None,
) -> Counter[str]:
    """Brings a Redis under its budget, for ``patience`` seconds. Says how many runs went by tag."""
    dropped: Counter[str] = Counter()
    usage, deadline = store.usage(), time.monotonic() + patience
    budget = context.settings.byte_budget(usage.maxmemory or 0)
    if usage.maxmemory is None or usage.bytes <= FOR_SUCCESSES * budget:
        return dropped
    tombstones_of = tombstones_of or TombstoneMaker(context)
    # No run is lost while packing could have made room for it.
    while all_upgraded(store) and store.pack(0, BATCH) == BATCH:
        if time.monotonic() > deadline:
            return dropped

    def ended_excess(usage: Usage) -> float:
        return usage.bytes - max(0, usage.running - FOR_RUNNING * budget) - FOR_ALL * budget

    _evict(store, SUCCEEDED, lambda usage: usage.bytes - FOR_SUCCESSES * budget, tombstones_of)
    _evict(store, STUBS, ended_excess, tombstones_of)
    for tag in ORDER:
        dropped[tag] = _evict(store, tag, ended_excess, tombstones_of)
    if dropped[FAILED]:
        store.add_losses(dropped[FAILED])
    dropped[RUNNING] = _give_up_idle(store, budget, tombstones_of, time.monotonic() + patience)
    return dropped


def _evict(
    store: Store, tag: str, excess: Callable[[Usage], float], tombstones_of: TombstoneMaker
) -> int:
    total = 0
    while (over := excess(usage := store.usage())) > 0:
        # Runs go on ending meanwhile, each at several times its packed size.
        if tag == FAILED and all_upgraded(store) and store.pack(0, BATCH):
            if (over := excess(usage := store.usage())) <= 0:
                break
        [[runs]] = store.count([tag])
        # As many as would go if these runs were all that the journal held, which is never too many
        # where they are of a size.
        limit = max(1, min(BATCH, int(runs * over / usage.bytes)))
        keep = max(runs - limit, 1 if tag == FAILED else 0)
        dropped = store.trim(tag, keep, None, limit, tombstones_of)
        total += dropped
        if not dropped and store.count([tag]) == [[runs]]:
            break
    return total


def _give_up_idle(store: Store, budget: int, tombstones_of: TombstoneMaker, deadline: float) -> int:
    """The newest first, as if there had been no room to record them."""
    total = passed = 0
    while time.monotonic() < deadline:
        usage = store.usage()
        over = min(usage.bytes - FOR_ALL * budget, usage.running - FOR_RUNNING * budget)
        if over <= 0:
            break
        [[runs]] = store.count([RUNNING])
        limit = max(1, min(BATCH // 4, int(runs * over / usage.running)))
        if not (heads := store.tagged([RUNNING], limit=limit, offset=passed)):
            break
        for head in heads:
            record = store.load(head.id)
            if record and _only_waits(record) and _give_up(store, record, tombstones_of):
                total += 1
            else:
                passed += 1
    return total


def _only_waits(record: Record) -> bool:
    """Whether all that a run still needs is in its messages, as with plain Celery."""
    if record.head.state != "running" or record.cancelled or "resumed" in record.fields:
        return False
    if record.is_undoing or tickets.ROLL_BACK in record.flags:
        return False
    if records.HOLD in record.fields or tickets.deadline_in(record.flags):
        return False
    if "message_gone" in record.fields.get(records.STALLED, ""):
        return False
    if any(not name.startswith(records.MESSAGE) for name in record.blobs):
        return False
    if any(name.startswith((records.HANDLER, records.TRIPPED)) for name in record.fields):
        return False
    if any(
        step_state.status in records.BUSY or step_state.deaths
        for step_state in record.step_states.values()
    ):
        return False
    if any(one.state not in _WELL or one.loops for one in map(record.latest, record.step_states)):
        return False
    # The next step to end would be taken for the last, unless it says that it is one of a group.
    return sum(not (one.group or one.chord) for _, one in record.open_attempts()) <= 1


def _give_up(store: Store, record: Record, tombstones_of: TombstoneMaker) -> bool:
    store.add_tombstones(list(tombstones_of(record)))
    return store.drop(record.head.id, record)


def give_up(context: AppContext, store: Store, record: Record) -> bool:
    """Drops a run that has not ended. Its steps still run, if their messages come."""
    return _give_up(store, record, TombstoneMaker(context, settled=False))
