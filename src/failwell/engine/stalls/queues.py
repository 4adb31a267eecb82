"""What is known of each queue: who consumes it, and which messages must have left it.

All processes share that through the journal. Whoever finds it out of date looks at the broker, so
the broker's cost is one look for each queue and interval, however many runs and workers there are.
"""

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from kombu.connection import Connection
from kombu.exceptions import OperationalError

from failwell.adapters.brokers import broker_on, impatient_connection
from failwell.adapters.brokers.base import Glance
from failwell.context import AppContext, delivery_of, logger
from failwell.core.records import Record, dump, worker_of
from failwell.retention.eviction import FOR_WAITING
from failwell.store.interface import STATE, Swap, key

#: How many looks ``failwell_stalled_after`` has room for.
LOOKS = 8
#: In milliseconds: how far a rough count may be behind, as SQS says of its own.
LAG = 60_000
_MEMO = "queue"


def interval(context: AppContext) -> int:
    """Between two looks, in milliseconds."""
    return min(int(context.settings.stalled_after * 1000) // LOOKS, 60_000)


@dataclass(frozen=True)
class Worker:
    """What a heartbeat says."""

    name: str
    #: The queues that it consumes, each with how many fresh messages of the default priority it
    #: has taken. ``None`` for an older worker, which may consume any.
    queues: dict[str, int] | None
    #: While it runs so many steps, it reads no message that the broker has sent it. 0 for never.
    deaf_at: int = 0
    #: The messages before this delivery came by a connection that it has lost, and went with it.
    first_held: int = 0
    #: It may have messages that it has long been too busy to tell the journal of.
    behind: bool = False

    @classmethod
    def load(cls, info: str) -> "Worker":
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            about = json.loads(info)
            more = {name: about.get(name, 0) for name in ("deaf_at", "first_held", "behind")}
            return cls(about["name"], about.get("queues"), **more)
        return cls("", None)


@dataclass(frozen=True)
class QueueLog:
    """Times are on the store's clock, and 0 is never."""

    looked: int = 0
    depth: int = 0
    oldest: str = ""
    #: When a worker with failwell last consumed it; and when anything else was seen to.
    ours: int = 0
    others: int = 0
    #: Since when it has held messages with no sign of a consumer.
    unheard: int = 0
    #: When it last held messages and had been unheard for ``failwell_stalled_after``.
    stuck: int = 0
    #: Each is when it was shown, and the time before which every message that was sent has left.
    #: The second list holds only for messages of the default priority.
    emptied: list[list[int]] = field(default_factory=list)
    passed: list[list[int]] = field(default_factory=list)
    #: A backlog is passed once as many messages have been taken as it held at the time ``mark``.
    mark: int = 0
    owed: int = 0
    #: Each worker's count at the last look.
    taken: dict[str, int] = field(default_factory=dict)
    #: When each was last able to tell of what it had taken. A silent one keeps its time.
    heard: dict[str, int] = field(default_factory=dict)
    #: When it was found empty, and its backlog taken. Each is proof once all have been heard since.
    drained: int = 0
    paid: int = 0
    #: The broker only estimates, and shows no consumer. Then ``passed`` is a hint and no proof.
    rough: bool = False
    #: Since when each of its estimates has been nought.
    quiet: int = 0

    @classmethod
    def load(cls, text: str) -> "QueueLog":
        with suppress(ValueError, TypeError, KeyError):
            stored, blank = json.loads(text), cls()
            given = {one.name: stored[one.name] for one in fields(cls)}
            if all(type(value) is type(getattr(blank, name)) for name, value in given.items()):
                return cls(**given)
        return cls()

    def has_left(self, sent: int, by: int, any_priority: bool = False) -> bool:
        """Whether a message that was sent by then was known to have left by that time."""
        proofs = self.emptied if any_priority or self.rough else self.emptied + self.passed
        return any(shown <= by and sent < before for shown, before in proofs)

    def seems_to_have_left(self, sent: int, by: int) -> bool:
        """For a judgement that a late message overturns."""
        return replace(self, rough=False).has_left(sent, by)


def _recent(proofs: list[list[int]], since: int) -> list[list[int]]:
    """Of the older ones, only the latest matters."""
    return [one for one in proofs if one[0] <= since][-1:] + [
        one for one in proofs if one[0] > since
    ]


class Lookout(ExitStack):
    """For one round of judging. It asks each question once."""

    def __init__(self, context: AppContext) -> None:
        super().__init__()
        self._context, self._store = context, context.store
        self._after = int(context.settings.stalled_after * 1000)
        self._logs: dict[str, QueueLog | None] = {}
        self._deaf: dict[str, bool] = {}

    @cached_property
    def workers(self) -> dict[str, Worker]:
        return {one: Worker.load(info) for one, info in self._store.workers().items()}

    @cached_property
    def running(self) -> int:
        return self._store.count([STATE + "running"])[0][0]

    def is_with_a_worker(self, owner: str) -> bool:
        """Of a message that this owner has told the journal of."""
        worker = self.workers.get(worker_of(owner))
        return bool(worker and delivery_of(owner) >= worker.first_held)

    def told_by(self, queue: str, latest: int) -> int:
        """A time up to ``latest``. Workers have told of all that they had taken by then.

        A silent worker holds up only what it may have. In a large fleet one is always silent.
        """
        behind = (one for one in self.workers.values() if one.behind)
        if self._is_full or any(queue in (one.queues or ()) for one in behind):
            return 0
        heard = self._last_heard(self._logs.get(queue) or QueueLog())
        return min([latest, *(at - self._after for at in heard)])

    def _last_heard(self, log: QueueLog) -> list[int]:
        """For each worker that may have messages of the queue, and be unable to say so."""
        return [log.heard.get(one, 0) for one in log.taken if self._is_deaf(one)]

    @property
    def shows_consumers(self) -> bool:
        return broker_on(self._connection).shows_consumers

    @cached_property
    def _is_full(self) -> bool:
        usage = self._store.usage()
        budget = self._context.settings.byte_budget(usage.maxmemory or 0)
        return usage.maxmemory is not None and usage.bytes > FOR_WAITING * budget

    @cached_property
    def _connections(self) -> list[Connection]:
        """If messages are sent to one server and taken from another, they may wait in either."""
        app = self._context.app
        read, write = app.conf.broker_read_url, app.conf.broker_write_url
        urls = [read] if read == write else [read, write]
        return [self.enter_context(impatient_connection(app, url)) for url in urls]

    @property
    def _connection(self) -> Connection:
        return self._connections[0]

    def log(self, queue: str, max_age: int | None = None) -> QueueLog | None:
        """``None`` if the broker cannot say, now or ever. ``max_age`` asks for an earlier look."""
        if queue not in self._logs:
            self._logs[queue] = self._current(queue, max_age) if queue else None
        return self._logs[queue]

    def every_log(self, run: Record, max_age: int | None = None) -> dict[str, QueueLog | None]:
        """Of each queue that is known here, for a message whose own is not."""
        used = {one.destination for one in run.attempts.values()} - {""}
        consumed = (queue for one in self.workers.values() for queue in one.queues or ())
        queues = {*used, *consumed, *self._context.app.amqp.queues}
        return {queue: self.log(queue, max_age) for queue in queues}

    @property
    def is_away(self) -> bool:
        """The broker has just failed to answer."""
        return time.monotonic() < _away_until.get((self._context.namespace, ""), 0)

    def _current(self, queue: str, max_age: int | None) -> QueueLog | None:
        stored, now = self._store.memo(_MEMO, key(queue)), self._store.now()
        log = QueueLog.load(stored)
        if 0 <= now - log.looked < min(interval(self._context), max_age or math.inf):
            return log
        if (glance := self._glance(queue)) is None:
            return None
        log = self._after_look(queue, log, glance, now)
        _save(self._context, queue, stored, log)
        return log

    def _glance(self, queue: str) -> Glance | None:
        namespace, seen = self._context.namespace, []
        if any(time.monotonic() < _away_until.get((namespace, one), 0) for one in ("", queue)):
            return None
        for connection in self._connections:
            try:
                if (glance := broker_on(connection).glance(queue)) is None:
                    return None
            except Exception as error:  # Each transport has its own.
                logger.debug("Could not look at the queue %r", queue, exc_info=True)
                # One queue that is forbidden must not hide the others.
                away = isinstance(error, (OperationalError, *connection.connection_errors))
                until = time.monotonic() + interval(self._context) / 1000
                _away_until[namespace, "" if away else queue] = until
                return None
            seen.append(glance)
        consumers = max((one.consumers for one in seen if one.consumers is not None), default=None)
        depth, _, oldest, in_flight, delayed = zip(*seen, strict=True)
        return Glance(sum(depth), consumers, "".join(oldest), sum(in_flight), sum(delayed))

    def _after_look(self, queue: str, log: QueueLog, glance: Glance, now: int) -> QueueLog:
        own = {
            name: one
            for name, one in self.workers.items()
            if one.queues is None or queue in one.queues
        }
        broker = broker_on(self._connection)
        if broker.counts_roughly:
            # What a dead worker had stays in flight until the broker takes it back.
            others = bool(glance.in_flight) and not own and now - log.ours > broker.keeps_back * 1e3
            heard = bool(own) or others
            moved = glance.depth < log.depth or glance.oldest != log.oldest
        elif glance.consumers is None:
            others = not own and bool(self.strangers_on(queue))
            heard = bool(own) or others
            moved = bool(glance.depth and log.depth) and glance.oldest != log.oldest
        else:
            heard, others = glance.consumers > 0, glance.consumers > len(own)
            moved = not log.ours and 0 < glance.depth < log.depth
        taken = {name: one.queues[queue] for name, one in own.items() if one.queues}
        silent = {
            name: count
            for name, count in log.taken.items()
            if name not in self.workers and self._is_deaf(name)
        }
        meanwhile = glance.consumers is None and log.ours > log.unheard
        unheard = 0 if heard or meanwhile else log.unheard
        if glance.depth and not heard and (moved or not unheard or not log.depth):
            # Since the last worker went, nobody may have been there to look.
            left = log.ours + interval(self._context)
            unheard = (
                min(left, now) if log.ours and log.looked <= left and not self.workers else now
            )
        seen = replace(
            log,
            looked=now,
            depth=glance.depth,
            oldest=glance.oldest,
            ours=now if taken else log.ours,
            others=now if others else log.others,
            unheard=unheard,
            stuck=now if glance.depth and 0 < unheard <= now - self._after else log.stuck,
            taken=taken | silent,
        )
        seen = self._counted(log, self._with_hearings(log, seen))
        return self._estimated(seen, glance) if broker.counts_roughly else self._emptied(seen)

    def _with_hearings(self, before: QueueLog, log: QueueLog) -> QueueLog:
        now, heard = log.looked, {}
        for name in log.taken:
            if worker := self.workers.get(name):
                # A solo worker may be just between two of its steps.
                heard[name] = 0 if worker.behind or worker.deaf_at else now
            elif (at := before.heard.get(name, 0)) < now:  # Unless the clock has stepped back.
                heard[name] = at
        # What a worker took and never told of goes back to the queue, and on to any other.
        told = min([now, *(before.heard.get(one, 0) for one in before.taken.keys() - log.taken)])
        drained, paid = (at if at <= told else 0 for at in (log.drained, log.paid))
        return replace(log, heard=heard, drained=drained, paid=paid)

    def _proofs_kept(self, log: QueueLog, proofs: list[list[int]]) -> list[list[int]]:
        return _recent(proofs, min([log.looked, *filter(None, log.heard.values())]) - self._after)

    def _emptied(self, log: QueueLog) -> QueueLog:
        now, drained, emptied = log.looked, log.drained, log.emptied
        if not log.depth:
            heard = self._last_heard(log)
            if not heard or 0 < drained <= min(heard):
                emptied, drained = [*emptied, [now, drained if heard else now]], 0
            drained = drained or (now if heard else 0)
        return replace(log, drained=drained, emptied=self._proofs_kept(log, emptied))

    def _estimated(self, log: QueueLog, glance: Glance) -> QueueLog:
        """Such a queue is empty only once it has shown nothing for as long as its counts lag."""
        now, since = log.looked, log.looked - self._after
        quiet = 0 if glance.depth or glance.in_flight or glance.delayed else log.quiet or now
        emptied = _recent(log.emptied + [[now, now - LAG]] * (0 < quiet <= now - LAG), since)
        passed = _recent(log.passed + [[now, now]] * (not glance.depth), since)
        return replace(log, rough=True, quiet=quiet, emptied=emptied, passed=passed)

    def _counted(self, before: QueueLog, log: QueueLog) -> QueueLog:
        """For a queue that is never found empty."""
        now, owed, passed = log.looked, log.owed, log.passed
        # Heartbeats lag, so the counts of the first interval may be of earlier messages.
        if before.looked - log.mark >= self._context.lease // 3:
            owed -= sum(n - min(n, before.taken.get(name, n)) for name, n in log.taken.items())
        # A fall in depth says nothing of a message that more urgent ones may be overtaking.
        usual = self._context.app.conf.task_default_priority or 0
        if not log.ours and usual == broker_on(self._connection).first_priority:
            owed -= max(0, before.depth - log.depth)
        if log.mark and log.depth:
            paid = 0 if owed > 0 else log.paid or now
            if not 0 < paid <= min(self._last_heard(log), default=now):
                return replace(log, owed=owed, paid=paid)
            passed = self._proofs_kept(log, [*passed, [now, log.mark]])
        return replace(log, mark=now if log.depth else 0, owed=log.depth, paid=0, passed=passed)

    def _is_deaf(self, worker_id: str) -> bool:
        """One whose lease has run out counts as such until its steps are rescued."""
        if worker_id not in self._deaf:
            limit = worker.deaf_at if (worker := self.workers.get(worker_id)) else 1
            self._deaf[worker_id] = bool(limit) and len(self._store.held(worker_id)) >= limit
        return self._deaf[worker_id]

    # Workers without failwell

    def strangers_on(self, queue: str) -> list[str]:
        return [name for name, queues in self._strangers.queues.items() if queue in queues]

    def is_at_a_stranger(self, step_id: str) -> bool:
        strangers = self._strangers
        if strangers.steps is None:
            strangers.ask_for_steps(self._context, self._connection)
        return step_id in (strangers.steps or ())

    @cached_property
    def _strangers(self) -> "_Strangers":
        known = _strangers.get(self._context.namespace)
        if known is None or (time.monotonic() - known.asked) * 1000 >= max(
            interval(self._context), 2000
        ):
            names = {one.name for one in self.workers.values()}
            known = _Strangers(self._context, self._connection, names)
            _strangers[self._context.namespace] = known
        return known


class _Strangers:
    """The workers that answer Celery's remote control, and have no heartbeat in this journal."""

    def __init__(self, context: AppContext, connection: Connection, known: set[str]) -> None:
        self.queues: dict[str, set[str]] = {}
        self.steps: set[str] | None = None
        if broker_on(connection).has_fanout and context.app.conf.worker_enable_remote_control:
            replies = context.app.control.inspect(connection=connection).active_queues() or {}
            for name in replies.keys() - known:
                self.queues[name] = {one["name"] for one in _entries(replies[name])}
        self.asked = time.monotonic()

    def ask_for_steps(self, context: AppContext, connection: Connection) -> None:
        inspect = context.app.control.inspect([*self.queues], connection=connection)
        # In the order that a message goes through them, so that none slips between two answers.
        asks = (inspect.scheduled, inspect.reserved, inspect.active) if self.queues else ()
        found = [one for ask in asks for own in (ask() or {}).values() for one in _entries(own)]
        self.steps = {one.get("request", one).get("id") for one in found}


def _entries(reply: object) -> Iterator[dict[str, Any]]:
    return (one for one in (reply if isinstance(reply, list) else ()) if isinstance(one, dict))


_strangers: dict[str, _Strangers] = {}
#: By namespace and queue; with no queue for the whole broker.
_away_until: dict[tuple[str, str], float] = {}


def _save(context: AppContext, queue: str, stored: str, log: QueueLog) -> None:
    lifetime = int(max(context.settings.keep_silent_for, 2 * 86400) * 1000)
    context.store.swap_memos([Swap(_MEMO, key(queue), stored, dump(vars(log)), lifetime)])


def note_consumed(context: AppContext, queues: list[str]) -> None:
    """So that it is known whose these queues were, if this worker dies before anybody looks."""
    store = context.store
    now = store.now()
    for queue in queues:
        log = QueueLog.load(stored := store.memo(_MEMO, key(queue)))
        if now - log.ours >= interval(context) // 2:
            _save(context, queue, stored, replace(log, ours=now))
    if unused := store.due_memos(_MEMO, 100, context.lease):
        store.swap_memos([Swap(_MEMO, name, old, "") for name, old in unused.items()])
