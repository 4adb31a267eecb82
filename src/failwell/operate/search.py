"""Goes through a journal's runs, newest first and a page at a time, for those that fit a search."""

import heapq
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from failwell.context import AppContext
from failwell.core.records import ERASED
from failwell.core.report.run import Run
from failwell.core.search.query import Query
from failwell.core.search.texts import Text
from failwell.engine import finding
from failwell.operate import browse, lookup
from failwell.operate.browse import Filter, Listed
from failwell.settings import duration
from failwell.store.interface import ALL, Place, Store

#: The first page is small, so that a recent run is found at once.
_FIRST_PAGE, _LARGEST_PAGE = 100, 2000


class Match(NamedTuple):
    #: As ``after``, it gives the matches that follow this one.
    place: Place
    texts: list[Text]


class Allowance:
    """The time that a search of all runs may take. It reads one page in any case."""

    def __init__(self, seconds: float) -> None:
        self._until = time.monotonic() + seconds
        #: The last run that was read, if the time ran out before the runs did.
        self.reached: Place | None = None

    def of(self, pages: Iterator[list[Place]]) -> Iterator[list[Place]]:
        last = None
        for page in pages:
            if last and time.monotonic() > self._until:
                self.reached = last
                return
            yield page
            last = page[-1]


def within(
    context: AppContext, allowance: Allowance, query: Query, after: Place | None
) -> Iterator[Match]:
    return _fitting(context.store, allowance.of(_pages(context.store, [ALL], 0, after)), query)


def matches(
    context: AppContext, wanted: Filter, query: Query | None, after: Place | None = None
) -> Iterator[Match]:
    """A run whose state changes meanwhile moves to the front, so ``every`` looks there again."""
    store = context.store
    since = wanted.earliest(store)
    walks = [_fitting(store, _pages(store, tags, since, after), query) for tags in wanted.tags]
    last = None
    for match in heapq.merge(*walks, reverse=True):
        if match.place.run != last:  # "failed" and "unsuccessful" both have it.
            yield match
        last = match.place.run


def _pages(
    store: Store, tags: Sequence[str], since: int, after: Place | None
) -> Iterator[list[Place]]:
    size = _FIRST_PAGE
    while page := store.walk(tags, since, after, size):
        yield page
        after, size = page[-1], min(2 * size, _LARGEST_PAGE)


def _fitting(store: Store, pages: Iterator[list[Place]], query: Query | None) -> Iterator[Match]:
    if query is None:
        yield from (Match(place, []) for page in pages for place in page)
        return

    def look(page: list[Place]) -> list[Match]:
        found = map(query.found_in, store.cuttings([place.run for place in page]))
        return [Match(*match) for match in zip(page, found, strict=True) if match[1]]

    # Two pages at a time, so that the server and this process work side by side.
    with ThreadPoolExecutor(2, "failwell_search") as lanes:
        ahead: deque[Future[list[Match]]] = deque()
        for page in pages:
            ahead.append(lanes.submit(look, page))
            if len(ahead) > 1:
                yield from ahead.popleft().result()
        for rest in ahead:
            yield from rest.result()


def every(context: AppContext, wanted: Filter, query: Query | None) -> Iterator[Match]:
    """Each run that was there at the start, once. Those that moved meanwhile come last."""
    store, seen = context.store, set[str]()
    began = store.now()
    for match in matches(context, wanted, query):
        if match.place.run not in seen:
            seen.add(match.place.run)
            yield match
    meanwhile = replace(wanted, since=(store.now() - began) / 1000 + 1)
    for match in matches(context, meanwhile, query):
        if match.place.run not in seen and match.place.at >= began:
            seen.add(match.place.run)
            if any(head.created <= began for head in store.heads([match.place.run])):
                yield match


def reports(context: AppContext, wanted: Filter, query: Query | None) -> Iterator[Run]:
    """The caller may take its time, so a run may have gone on by the time that its turn comes."""
    for match in every(context, wanted, query):
        record = context.store.load(match.place.run)
        if record and record.head.state != ERASED and wanted.allows(record.head.state):
            yield finding.view(context, record)


def filter_of(
    context: AppContext, state: str | Iterable[str], task: object, cause: object, since: object
) -> Filter:
    """From what somebody typed, or what a program has at hand. ``None`` is any."""
    if isinstance(since, datetime):
        since = max(0.0, time.time() - since.timestamp())
    try:
        age = None if since is None else duration(since)
    except ValueError:
        raise ValueError(f"{since!r} is not an age. Use one such as 12h or 7d.") from None
    return Filter(
        browse.states([state] if isinstance(state, str) else [*map(str, state)]),
        None if task is None else lookup.task(context, str(getattr(task, "name", task))),
        None if cause is None else lookup.whole_cause_id(context, str(cause)),
        age,
    )


def listed(context: AppContext, found: Iterator[Match], limit: int) -> list[Listed]:
    texts = {match.place.run: match.texts for match in islice(found, limit)}
    runs = browse.listed(context, context.store.heads([*texts]))
    return [replace(run, matched=texts[run.id]) for run in runs]
