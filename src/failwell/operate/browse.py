"""Listings of causes, runs and counters. A damaged record is listed with what can be read of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from failwell.context import AppContext
from failwell.core.records import Head, Record
from failwell.core.report.assemble import when
from failwell.core.report.run import jsonable
from failwell.core.report.verdict import EXPECTED
from failwell.core.search import texts
from failwell.core.search.texts import Text
from failwell.core.states import RUN_STATES, names_in, run_state
from failwell.engine.stalls import judging
from failwell.store.interface import (
    AGAIN,
    ALL,
    CAUSE,
    FIRST,
    STATE,
    TASK,
    UNSUCCESSFUL,
    CauseEntry,
    Store,
    key,
)

KINDS = ("failed", "lost", "stalled", "item", "allowed", *EXPECTED)

_MINUTE = 60_000
_BARS = 24
#: Runs whose keys and arguments are read together.
_PAGE = 200
_BAR_MINUTES = (1, 5, 30, 60, 6 * 60, 24 * 60)


@dataclass
class Cause:
    id: str
    #: One of ``KINDS``, or ``unknown`` if its record is damaged.
    kind: str
    task: str
    type: str
    place: str
    #: The latest run's.
    message: str
    runs: int
    first: datetime | None
    last: datetime | None

    @property
    def expected(self) -> bool:
        return self.kind in EXPECTED

    def as_dict(self) -> dict[str, object]:
        return jsonable(vars(self).items()) | {"expected": self.expected}


class Histogram(NamedTuple):
    #: Runs, oldest first. The last bar ends now.
    bars: list[int]
    seconds_a_bar: int


@dataclass
class Listed:
    """What a listing knows about a run, without loading it."""

    id: str
    state: str
    task: str
    started: datetime | None
    updated: datetime | None
    #: The first step that went wrong: id, task, state, type and message.
    cause: dict[str, str] | None = None
    counts: dict[str, int] = field(default_factory=dict)
    key: str | None = None
    #: Those of its first step that has any.
    arguments: str = ""
    #: The texts by which a search found it.
    matched: Sequence[Text] = ()

    @property
    def about(self) -> str:
        return self.key or self.arguments

    @property
    def why(self) -> str:
        cause = self.cause or {}
        what = cause.get("type")
        if what and cause["task"] != self.task:
            what += f" in {cause['task']}"
        return ": ".join(filter(None, (what, cause.get("message"))))

    def as_dict(self) -> dict[str, object]:
        return jsonable(vars(self).items()) | {"matched": [one._asdict() for one in self.matched]}


@dataclass
class Filter:
    #: Any of these. Besides the run states there is ``unsuccessful``.
    states: Sequence[str] = ()
    task: str | None = None
    cause: str | None = None
    #: In seconds before now.
    since: float | None = None
    #: The tag with the fewest runs, if somebody has counted them.
    narrowest: str = ""

    @property
    def tags(self) -> list[list[str]]:
        """A run fits if it has all of any of these. The narrowest is first, and is walked."""
        tags = [key(CAUSE + self.cause)] if self.cause else []
        tags += [key(TASK + self.task)] if self.task else []
        by_state = [[*tags, name if name == UNSUCCESSFUL else STATE + name] for name in self.states]
        found = by_state or [tags or [ALL]]
        return [sorted(one, key=lambda tag: tag != self.narrowest) for one in found]

    def earliest(self, store: Store) -> int:
        return 0 if self.since is None else int(max(0, store.now() - self.since * 1000))

    def allows(self, state: str) -> bool:
        unsuccessful = UNSUCCESSFUL in self.states and state not in ("running", "succeeded")
        return not self.states or state in self.states or unsuccessful


def _object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _time(milliseconds: int) -> datetime | None:
    try:
        return when(milliseconds)
    except (ValueError, OverflowError, OSError, TypeError):
        return None


def _texts(data: dict[str, object], *names: str) -> dict[str, str]:
    return {name: value if isinstance(value := data.get(name), str) else "" for name in names}


def _cause(entry: CauseEntry) -> Cause:
    info = _texts(_object(entry.info), "kind", "task", "type", "place", "message")
    if info["kind"] not in KINDS:
        info["kind"] = "unknown"
        info["message"] = info["message"] or "Its description is damaged; its runs have theirs."
    first, last = _time(entry.first), _time(entry.last)
    return Cause(entry.id, **info, runs=entry.runs, first=first, last=last)


def causes(context: AppContext) -> list[Cause]:
    """The largest first, with the expected endings after all the others."""
    judging.without_workers(context)
    found = map(_cause, context.store.causes())
    return sorted(found, key=lambda cause: (cause.expected, -cause.runs, cause.id))


def cause_ids(record: Record) -> list[str]:
    return [tag.removeprefix(CAUSE) for tag in record.tags if tag.startswith(CAUSE)]


def histograms(
    context: AppContext, shown: Sequence[Cause], longest: int = 60
) -> dict[str, Histogram]:
    """By when each run first had its cause, so that a resume which fails again moves nothing.

    They share one scale: the finest that shows every run, up to ``longest`` minutes a bar.
    """
    if not shown:
        return {}
    now = context.store.now()
    age = now - min(cause.first.timestamp() * 1000 if cause.first else now for cause in shown)
    minutes = next((m for m in _BAR_MINUTES if age < _BARS * m * _MINUTE), longest)
    minutes = min(minutes, longest)
    edges = [now - ago * minutes * _MINUTE for ago in range(_BARS, 0, -1)]
    found = joined(context.store, [cause.id for cause in shown], edges)
    return {id: Histogram(bars, minutes * 60) for id, bars in found.items()}


def joined(store: Store, causes: Sequence[str], edges: Sequence[int]) -> dict[str, list[int]]:
    """As ``Store.count``, by when each run first had the cause."""
    found = dict(zip(causes, store.count([CAUSE + id for id in causes], edges), strict=True))
    repeated = zip(causes, store.count([AGAIN + id for id in causes], edges[:1]), strict=True)
    if moved := [id for id, [runs] in repeated if runs]:
        counts = store.count([prefix + id for id in moved for prefix in (AGAIN, FIRST)], edges)
        for id, again, first in zip(moved, counts[::2], counts[1::2], strict=True):
            bars = zip(found[id], again, first, strict=True)
            found[id] = [max(0, last - late) + early for last, late, early in bars]
    return found


def _listed(head: Head, own: Sequence[Text]) -> Listed:
    state = head.state if head.state in RUN_STATES else "unknown"
    run = Listed(head.id, state, head.task, _time(head.created), _time(head.updated))
    run.key, run.arguments = texts.first(own, "key") or None, texts.first(own, "arguments")
    summary = _object(head.summary)
    # A resumed run still has the summary of its last ending.
    if summary.get("state") == state:
        if isinstance(cause := summary.get("cause"), dict):
            run.cause = _texts(cause, "id", "task", "state", "type", "message")
        if isinstance(counts := summary.get("counts"), dict):
            run.counts = {name: n for name, n in counts.items() if isinstance(n, int)}
    return run


def states(typed: Sequence[str]) -> list[str]:
    """Run states as somebody typed them, perhaps with commas. Raises ``ValueError``."""
    names = [name for text in typed for name in names_in(text.lower())]
    return list(dict.fromkeys(n if n == UNSUCCESSFUL else run_state(n) for n in names))


def runs(context: AppContext, wanted: Filter, limit: int = 50) -> list[Listed]:
    """Newest first."""
    judging.without_workers(context)
    store, tags = context.store, wanted.tags
    since = wanted.earliest(store)
    if len(tags) == 1:
        return listed(context, store.tagged(tags[0], since, limit))
    merged = {head.id: head for one in tags for head in store.tagged(one, since, limit)}
    heads = sorted(merged.values(), key=lambda head: -head.updated)
    return listed(context, heads[:limit])


def listed(context: AppContext, heads: Sequence[Head]) -> list[Listed]:
    ids = [head.id for head in heads]
    pages = (context.store.first_cuttings(ids[at : at + _PAGE]) for at in range(0, len(ids), _PAGE))
    return [*map(_listed, heads, (texts.texts_in(one) for page in pages for one in page))]


def is_being_resumed(context: AppContext, cause: Cause) -> bool:
    running = STATE + "running"
    # The first question is far cheaper, and usually settles it.
    tagged = context.store.tagged
    return bool(tagged([running], limit=1) and tagged([running, CAUSE + cause.id], limit=1))


def totals(context: AppContext, wanted: Sequence[str] = RUN_STATES) -> dict[str, int]:
    """The number of runs that the journal holds in each state."""
    counts = context.store.count([STATE + state for state in wanted])
    return {state: count for state, [count] in zip(wanted, counts, strict=True)}


def endings(context: AppContext) -> dict[tuple[str, str], int]:
    """How often steps have ended, by task and state, since the journal began."""
    found = {}
    for name, count in context.store.counters().items():
        state, _, task = name.partition(" ")
        if task:
            found[task, state] = count
    return found


def workers(context: AppContext) -> list[dict[str, str]]:
    """The name, the failwell version and the keys' fingerprints of each live worker."""
    infos = context.store.workers().values()
    found = [_texts(_object(info), "name", "version", "keys") for info in infos]
    return sorted(found, key=lambda worker: worker["name"])
