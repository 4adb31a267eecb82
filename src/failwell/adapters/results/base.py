"""What failwell asks of a result backend, and the answers of those that need no driver."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timezone, tzinfo
from typing import Any, NamedTuple

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.result import GroupResult, ResultBase

from failwell.adapters import compat
from failwell.adapters.mixing import mix_into
from failwell.adapters.outages import is_outage
from failwell.adapters.results.overrides import Overrides
from failwell.core.message import moment
from failwell.store.locate import Location

#: A result in Celery's own form.
Meta = dict[str, Any]

_STAND_IN = ".failwell"
#: In seconds.
_CLOCK_SKEW = 5


class StoredResult(NamedTuple):
    state: str
    value: Any = None
    traceback: str | None = None
    #: With a time zone, or ``None`` if that is unknown.
    date_done: datetime | str | None = None

    @classmethod
    def of(cls, meta: Meta) -> "StoredResult":
        return cls(meta["status"], meta.get("result"), meta.get("traceback"), meta.get("date_done"))

    @property
    def ready(self) -> bool:
        return self.state in states.READY_STATES

    @property
    def succeeded(self) -> bool:
        return bool(self.state == states.SUCCESS)

    def stored_since(self, start: int) -> bool:
        """Whether it can be this attempt's, and not that of an earlier use of the id."""
        done = moment(self.date_done)
        return done is None or done >= start / 1000 - _CLOCK_SKEW


class Member(NamedTuple):
    """What one member of a chord came to."""

    id: str
    position: int | None
    state: str
    result: Any


def stand_in_id(step_id: str) -> str:
    """Where a chord member's ending is stored when its own result must be left alone."""
    return step_id + _STAND_IN


def leaf_ids(result: ResultBase) -> Iterator[str]:
    if isinstance(result, GroupResult):
        for member in result.results:
            yield from leaf_ids(member)
    else:
        yield result.id


def is_refusal(error: Exception) -> bool:
    """Whether the backend will never take this call."""
    return not (isinstance(error, compat.STEERING) or is_outage(error))


def printable(text: str, encoding: str = "utf-8") -> str:
    """A database's text holds no NUL, and no half of a surrogate pair."""
    return text.replace("\0", "\\x00").encode(encoding, "backslashreplace").decode(encoding)


class Results:
    """A backend that any process can read, and whose chords ``chord_unlock`` polls."""

    overrides: type = Overrides
    enabled = True
    #: Any process can read a stored result back.
    readable = True
    #: A chord joins what its members report, once each, and never reads their stored results.
    joins_reports = False
    #: How many results to forget between two renewals of a lease.
    batch_size = 5
    #: The journal goes on the broker rather than here, if it can go on either.
    yields_journal = False
    on_sql = False
    #: What ``journal_location`` found missing, as the end of a sentence.
    journal_lacks = ""
    #: Results expire in ``cleanup``, which spares those that ``renew`` was given.
    cleans_up = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def attach(self, hooks: type, below: type) -> None:
        """``hooks`` goes before the backend's class, and ``below`` just before Celery's base."""
        mix_into(self.backend, hooks, self.overrides, below=(below,))

    def journal_location(self) -> Location | None:
        """Where a journal could be kept on the same server."""
        return None

    def ping(self) -> None:
        """Raises if the server is away."""
        self.backend.get_state("failwell")

    # Reading

    def meta(self, step_id: str) -> Meta:
        try:
            meta = dict(self.backend._get_task_meta_for(step_id))
        except Exception as error:
            if step_id.endswith(_STAND_IN) and is_refusal(error):
                # This backend takes only real ids, so it has no stand-in.
                return {"status": states.PENDING, "result": None}
            raise
        done = meta.get("date_done")
        if isinstance(done, datetime) and done.tzinfo is None:
            zone = self.naive_zone()
            # Of an hour that comes twice in autumn, the later: the earlier would prove it stale.
            meta["date_done"] = zone and done.replace(tzinfo=zone, fold=1)
        return meta

    def read(self, step_id: str) -> StoredResult:
        """Past every cache."""
        return StoredResult.of(self.meta(step_id))

    def read_many(self, step_ids: Sequence[str]) -> dict[str, StoredResult]:
        """The results that exist. Their errors may be left as they are stored."""
        found = {step_id: self.read(step_id) for step_id in step_ids}
        return {name: stored for name, stored in found.items() if stored.state != states.PENDING}

    def naive_zone(self) -> tzinfo | None:
        """The time zone of a ``date_done`` that comes without one; ``None`` if unknown."""
        return timezone.utc

    # Writing

    def storable(self, traceback: str) -> str:
        return traceback

    def in_transaction(self) -> bool:
        """Whether a result stored just now would be rolled back with the task's own writes."""
        return False

    def prolong(self, step_id: str) -> None:
        backend = self.backend
        if getattr(backend, "supports_autoexpire", False) and backend.expires:
            backend.expire(backend.get_key_for_task(step_id), backend.expires)

    def renew(self, step_ids: Sequence[str]) -> None:
        """Dates these results from now."""

    def forget(self, step_ids: Sequence[str], request_of: Callable[[str], Context]) -> None:
        """Where a backend cannot forget a result, it is set to PENDING under its own request."""
        for step_id in step_ids:
            try:
                self.backend.forget(step_id)
            except Exception as error:
                if is_outage(error):
                    raise
                request = request_of(step_id)
                self.backend.store_result(step_id, None, states.PENDING, request=request)

    def clear_prefix(self, prefix: str) -> bool:
        """For the demo: deletes every key with this prefix. False if the server has no keys."""
        return False

    def write_with_close(
        self, step_id: str, value: object, request: Context
    ) -> Callable[..., bool | None] | None:
        """A write that stores a first result as it closes the step, in a journal kept here."""
        return None

    def write_with_count(
        self, step_id: str, value: object, request: Context
    ) -> AbstractContextManager[None] | None:
        """A block in which reporting a member to its chord also stores its first result."""
        return None

    # Chords

    @property
    def counts_chords(self) -> bool:
        """Whether members report to a counter. If not, ``chord_unlock`` polls their results."""
        return compat.plain_type(self.backend).apply_chord is not Backend.apply_chord

    def member_meta(self, step_id: str, meta: Meta) -> Meta:
        """A member's result as a join must see it."""
        if meta["status"] in states.READY_STATES or self.joins_reports:
            return meta
        stand_in = self.meta(stand_in_id(step_id))
        return stand_in if stand_in["status"] in states.READY_STATES else meta

    def members(self, group: str, header: GroupResult | None) -> list[Member]:
        ids = leaf_ids(header) if header else ()
        metas = {name: self.member_meta(name, self.meta(name)) for name in ids}
        return [Member(name, None, meta["status"], meta["result"]) for name, meta in metas.items()]

    def keep_header(self, group: str) -> None:
        """Before a bad member is reported: the chord's members must be known once it has failed."""

    def report_of(self, request: Context) -> StoredResult:
        """What its chord would take a member to have come to."""
        return StoredResult.of(self.member_meta(request.id, self.meta(request.id)))

    def has_joined(self, group: str) -> bool:
        """True only while the backend remembers that the chord has gone on to its body."""
        return False

    def shut_out(self, request: Context) -> None:
        """A member that has not reported yet is counted only after ``before_recount``."""

    def withdraw_failures(self, group: str) -> None:
        """Takes back the bad reports to a chord that has not ended."""

    def before_recount(self, request: Context, state: str, value: object) -> None:
        """Lets a chord be completed again by a member whose process died in the join."""

    def count_is_spent(self, group: str) -> bool:
        """Whether no report can complete the chord any more, as after its join has begun."""
        return False

    def after_failure(self, group: str) -> None:
        """What is left of the chord may expire as results do."""

    def forget_chord(self, group: str) -> None:
        """Clears whatever a backend that counts still has of a chord."""


class CountingCache(Results):
    """A key-value store with a counter for each chord, such as Memcached."""

    counts_chords = True

    def forget_chord(self, group: str) -> None:
        self.backend.delete(self.backend.get_key_for_chord(group))


class Unreadable(Results):
    """Only the caller ever sees a result, as with ``rpc://``."""

    readable = False

    def meta(self, step_id: str) -> Meta:
        return {"status": states.PENDING, "result": None}


class Disabled(Unreadable):
    enabled = counts_chords = False
