"""Whose each unacknowledged message on Redis is, so that a dead worker's can be put back.

kombu keeps all workers' messages in one hash, and their times in one index. In the same
transaction, a worker notes each message's time and queue in a hash of its own. A note whose time is
no longer the index's proves nothing: that message has been put back, and may be another worker's.
"""

import json
import time
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from kombu.transport import redis as transport
from kombu.transport import virtual
from kombu.utils.json import dumps, loads

from failwell.adapters.brokers import redis_line
from failwell.adapters.brokers.redis import key_prefix
from failwell.adapters.mixing import mix_into
from failwell.store.locate import RedisLocation
from failwell.store.redis.calls import Calls, Command, Guarded

#: How many messages are put back at once.
PAGE = 50
#: In seconds.
_TIMEOUT = 5
_HOLDERS = "consumers"


class Holder(NamedTuple):
    """A worker, and the whole keys of its notes and of kombu's hash and index."""

    worker_id: str
    notes: str
    messages: str
    times: str


class _Tolerant:
    """Mixed into kombu's ``QoS``."""

    channel: Any
    _delivered: dict[str, Any]
    _dirty: set[str]
    #: The tags that it still had when its connection was lost.
    failwell_left: Set[str] = frozenset()

    def restore_unacked(self, *args: Any, **options: Any) -> None:
        """It fails on a lost connection, in kombu 5.7 with an error that stops the worker."""
        with suppress(Exception):
            super().restore_unacked(*args, **options)  # type: ignore[misc]
        self.failwell_let_go()

    def failwell_let_go(self) -> None:
        self.failwell_left = self.failwell_left | (self._delivered.keys() - self._dirty)
        self._delivered.clear()


def tolerate_outages(channel: Any, earlier: WeakSet[Any]) -> None:
    """A task may outlast its channel, whose acknowledgement would then stop the worker too."""
    if isinstance(channel.qos, transport.QoS):
        mix_into(channel.qos, _Tolerant)
        for qos in earlier:
            qos.failwell_let_go()
            qos.channel = channel
        earlier.add(channel.qos)


class _Noting:
    """Mixed in above ``_Tolerant``."""

    channel: Any
    unacked_key: str
    unacked_index_key: str
    failwell_notes: str
    #: The worker's ``Unacked._left``.
    failwell_lost: set[str]
    _failwell_queue = ""

    def failwell_deliver(self, queue: str, deliver: Callable[[Any], Any], raw: Any) -> Any:
        self._failwell_queue = queue
        try:
            return deliver(raw)
        finally:
            self._failwell_queue = ""

    def append(self, message: Any, tag: str) -> None:
        """As kombu's, which gives no way to learn the time that it writes."""
        queue, self._failwell_queue = self._failwell_queue, ""
        if not queue:
            super().append(message, tag)  # type: ignore[misc]
            return
        channel, raw, route = self.channel, message._raw, message.delivery_info
        now = repr(time.time())
        key = channel._q_for_pri(queue, channel._get_message_priority(raw))
        self.failwell_lost.discard(tag)
        entry = dumps([raw, route["exchange"], route["routing_key"]])
        name = str(tag)  # Another language's client may give a message a number for its tag.
        redis_line.transact(
            channel,
            ("ZADD", self.unacked_index_key, now, name),
            ("HSET", self.unacked_key, name, entry),
            ("HSET", self.failwell_notes, name, f"{now} {key_prefix(channel)}{key}"),
        )
        virtual.QoS.append(self, message, tag)  # type: ignore[arg-type]

    def ack(self, tag: str) -> None:
        try:
            redis_line.transact(
                self.channel,
                ("ZREM", self.unacked_index_key, str(tag)),
                ("HDEL", self.unacked_key, str(tag)),
                ("HDEL", self.failwell_notes, str(tag)),
            )
        except Exception:
            # Its task has started, so it is not one of those that a lost connection left.
            self.failwell_lost.discard(tag)
            raise
        finally:
            virtual.QoS.ack(self, tag)  # type: ignore[arg-type]

    def _remove_from_indices(self, tag: str, pipe: Any = None) -> Any:
        pipe = super()._remove_from_indices(tag, pipe)  # type: ignore[misc]
        return pipe.execute_command("HDEL", self.failwell_notes, tag)


class _ChannelOverrides:
    qos: _Noting
    connection: Any
    active_fanout_queues: set[str]

    def basic_consume(self, queue: str, *args: Any, **options: Any) -> Any:
        """A broadcast is each worker's own, so it is not noted."""
        answer = super().basic_consume(queue, *args, **options)  # type: ignore[misc]
        if queue not in self.active_fanout_queues:
            callbacks = self.connection._callbacks
            callbacks[queue] = partial(self.qos.failwell_deliver, queue, callbacks[queue])
        return answer


class Unacked:
    """One worker's view. Its methods raise ``JournalUnavailable`` while the broker is away."""

    def __init__(self, location: RedisLocation, namespace: str, worker_id: str) -> None:
        self.location, self._worker_id = location, worker_id
        self._calls = Calls(location.pool(_TIMEOUT), location.prefix(namespace))
        self._own: Holder | None = None
        self._qos: Any = None
        #: The tags of this worker's earlier connections that kombu could not put back.
        self._left: set[str] = set()

    def watch(self, channel: Any, in_hand: Set[object]) -> None:
        """After ``tolerate_outages``. If this raises, the channel goes on with no notes.

        ``in_hand`` has the tags that may still run here, though their connection was lost.
        """
        if before := self._qos:
            self._left.update(before.failwell_left - before._dirty - in_hand)
        self._qos, qos = None, channel.qos
        if (type(qos).append, type(qos).ack) != (transport.QoS.append, transport.QoS.ack):
            return  # It is another transport's, or has no acknowledgements.
        notes = f"{channel.unacked_key}.failwell.{self._worker_id}"
        keys = (notes, channel.unacked_key, channel.unacked_index_key)
        own = Holder(self._worker_id, *(key_prefix(channel) + key for key in keys))
        # A key that this Redis user may not write would fail kombu's whole transaction.
        mine, messages = own.notes.encode(), own.messages.encode()
        self._calls.do(("HDEL", mine, ""), ("HEXISTS", messages, ""), _joining(own))
        mix_into(qos, _Noting)
        mix_into(channel, _ChannelOverrides)
        vars(qos).update(failwell_notes=notes, failwell_lost=self._left)
        self._own, self._qos = own, qos

    def holders(self) -> list[Holder]:
        """Joins them again too, in case Redis has lost the list."""
        if self._own is None:
            return []
        found, [members] = [], self._calls.query(("SMEMBERS", _HOLDERS))
        for member in members:
            with suppress(ValueError, TypeError):
                found.append(Holder(*map(str, json.loads(member))))
        if self._own not in found:
            self._calls.do(_joining(self._own))
        return found

    def close(self) -> None:
        self._calls.link.disconnect()

    def forget(self, holder: Holder) -> None:
        self._calls.force(("UNLINK", holder.notes.encode()), ("SREM", _HOLDERS, json.dumps(holder)))

    def put_back_own(self) -> Iterator[int]:
        """Those that a lost connection left."""
        if self._own and (left := set(self._left)):
            yield from self._put_back(self._own, self._left.__contains__)
            self._left -= left

    def put_back(self, holder: Holder) -> Iterator[int]:
        yield from self._put_back(holder, bool)
        self.forget(holder)

    def _put_back(self, holder: Holder, wanted: Callable[[str], bool]) -> Iterator[int]:
        """At the head of their queues, in the order they were taken. Gives each page's count."""
        calls, (notes, messages, times) = self._calls, (key.encode() for key in holder[1:])
        [flat] = calls.do(("HGETALL", notes))
        taken = []
        for tag, note in zip(flat[::2], flat[1::2], strict=True):
            with suppress(ValueError):
                when, queue = note.split(b" ", 1)
                if wanted(tag.decode()):
                    taken.append((float(when), tag, queue))
        taken.sort(reverse=True)
        for start in range(0, len(taken), PAGE):
            page, writes = taken[start : start + PAGE], []
            scores = calls.do(*(("ZSCORE", times, tag) for _, tag, *_ in page))
            [entries] = calls.do(("HMGET", messages, *(tag for _, tag, *_ in page)))
            for (when, tag, queue), score, entry in zip(page, scores, entries, strict=True):
                if score and float(score) == when and (message := _redelivered(entry)):
                    moves: list[Command] = [
                        ("RPUSH", queue, message),
                        ("ZREM", times, tag),
                        ("HDEL", messages, tag),
                        ("HDEL", notes, tag),
                    ]
                    guards: list[tuple[str, Command]] = [
                        (score.decode(), ("ZSCORE", times, tag)),
                        ("1", ("HEXISTS", messages, tag)),
                    ]
                    writes.append(Guarded(guards, moves))
            yield sum(calls.commit(writes))


def _joining(holder: Holder) -> Command:
    return "SADD", _HOLDERS, json.dumps(holder)


def _redelivered(entry: bytes | None) -> bytes | None:
    """As kombu marks it. One that cannot be read is left to the visibility timeout."""
    try:
        message = loads(entry or b"")[0]
        message["headers"]["redelivered"] = True
        message["properties"]["delivery_info"]["redelivered"] = True
    except (ValueError, LookupError, TypeError):
        return None
    return str(dumps(message)).encode()
