"""Pages of runs and causes. Each stays where it was at the first page, so none is passed over."""

import re
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from failwell.context import AppContext
from failwell.core.search.query import Query
from failwell.engine.stalls import judging
from failwell.operate import browse, search
from failwell.operate.browse import Cause, Filter, Listed
from failwell.operate.search import Allowance, Match
from failwell.store.interface import Place, key

T = TypeVar("T")

#: A page looks for its own among this many of the runs that have changed since the first.
MOVED = 1000


class Cursor(NamedTuple):
    #: When the first page was read.
    began: int
    #: Of the last run shown, its time; of the last cause, its size.
    rank: int
    id: str

    @property
    def place(self) -> Place:
        return Place(self.rank, self.id)

    def __str__(self) -> str:
        return f"{self.began}.{self.rank}.{self.id}"

    @classmethod
    def parse(cls, text: str) -> "Cursor | None":
        if not text:
            return None
        if not (found := re.fullmatch(r"([0-9]{1,15})\.([0-9]{1,15})\.(.+)", text)):
            raise ValueError("This link to a page is damaged. Start again from the first page.")
        return cls(int(found[1]), int(found[2]), key(found[3]))


@dataclass
class Page(Generic[T]):
    shown: list[T]
    #: What gives the next page, if there is one.
    next: Cursor | str | None = None
    #: The ids of those that have changed since the first page.
    changed: set[str] = field(default_factory=set)
    #: Too many have changed to look through them all.
    overtaken: bool = False
    #: A search ran out of time. It has not looked beyond ``next``.
    unfinished: bool = False


def runs(context: AppContext, wanted: Filter, after: Cursor | None, size: int) -> Page[Listed]:
    """Newest first. A run that has moved to the front since the first page is put at its start."""
    judging.without_workers(context)
    wanted, began = _narrowed(context, wanted), after.began if after else context.store.now()
    found = list(islice(search.matches(context, wanted, None, after and after.place), size + 1))
    moved, overtaken = _moved(context, wanted, None, after) if after else ([], False)
    return replace(_page(context, began, found, moved, size), overtaken=overtaken)


def matches(
    context: AppContext, query: Query, after: Cursor | None, size: int, allowance: Allowance
) -> Page[Listed]:
    """As ``runs``, but only as far as it gets in its time."""
    judging.without_workers(context)
    start = after or Cursor(context.store.now(), 2**53, "")
    found = list(islice(search.within(context, allowance, query, after and after.place), size + 1))
    moved, overtaken = _moved(context, Filter(), query, start)
    if reached := allowance.reached:
        moved = [one for one in moved if one.place >= reached]  # The next part has the others.
    page = replace(_page(context, start.began, found, moved, size), overtaken=overtaken)
    if reached and not page.next:
        return replace(page, next=Cursor(start.began, *reached), unfinished=True)
    return page


def _page(
    context: AppContext, began: int, found: list[Match], moved: list[Match], size: int
) -> Page[Listed]:
    merged = {one.place.run: one for one in (*moved, *found)}
    found = sorted(merged.values(), reverse=True)
    onward = Cursor(began, *found[size - 1].place) if len(found) > size else None
    shown = search.listed(context, iter(found), size)
    return Page(shown, onward, {one.place.run for one in moved})


def _narrowed(context: AppContext, wanted: Filter) -> Filter:
    if len(wanted.tags) > 1 or len(tags := wanted.tags[0]) == 1:
        return wanted
    sizes = context.store.count(tags, [wanted.earliest(context.store)])
    return replace(wanted, narrowest=min(zip(sizes, tags, strict=True))[1])


def _moved(
    context: AppContext, wanted: Filter, query: Query | None, after: Cursor
) -> tuple[list[Match], bool]:
    """A run was no further down than its start, so one that began above the cursor was shown."""
    store = context.store
    age = max(0, store.now() - after.began) / 1000 + 1
    recent = replace(wanted, since=age if wanted.since is None else min(age, wanted.since))
    latest = islice(search.matches(context, recent, query), MOVED + 1)
    texts = {one.place.run: one.texts for one in latest if one.place.at >= after.began}
    found = [Match(Place(head.created, head.id), texts[head.id]) for head in store.heads([*texts])]
    below = [one for one in found if one.place < after.place]
    return sorted(below, reverse=True), len(texts) > MOVED


def causes(context: AppContext, found: list[Cause], after: Cursor | None, size: int) -> Page[Cause]:
    """The largest first, by the size that each had at the first page."""
    store, sizes = context.store, {one.id: one.runs for one in found}
    began = after.began if after else store.now()
    grown = [one.id for one in found if one.last and one.last.timestamp() * 1000 > began]
    if after and grown:
        joined = browse.joined(store, grown, [began + 1])
        sizes |= {id: max(0, sizes[id] - new) for id, [new] in joined.items()}
    ranked = sorted(found, key=lambda one: (-sizes[one.id], one.id))
    rest = [
        one for one in ranked if not after or (-sizes[one.id], one.id) > (-after.rank, after.id)
    ]
    last = rest[size - 1].id if len(rest) > size else None
    return Page(rest[:size], last and Cursor(began, sizes[last], last))
