"""Which runs an action on a cause would touch, and what else they belong to."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from failwell.context import AppContext
from failwell.operate import browse
from failwell.operate.browse import Cause
from failwell.operate.bulk import Verb
from failwell.store.interface import CAUSE, STATE, Place, Store

_PAGE = 5000


class Extent(NamedTuple):
    """A cause's runs at one moment. A run that joins it later, or again, has a later time."""

    until: int
    runs: int


def _walk(store: Store, tags: Sequence[str], until: int | None) -> Iterator[Place]:
    after = None if until is None else Place(until + 1, "")
    while page := store.walk(tags, 0, after, _PAGE):
        yield from page
        after = page[-1]


def extent(context: AppContext, cause: str, until: int | None = None) -> Extent:
    if until is None:
        newest = context.store.walk([CAUSE + cause], 0, None, 1)
        until = newest[0].at if newest else 0
    return Extent(until, context.store.count([CAUSE + cause], [0, until + 1])[0][0])


def runs_of(context: AppContext, cause: str, verb: Verb, until: int | None = None) -> list[str]:
    """Oldest first. Of a cause's runs, only the stalled and the resumed can be cancelled."""
    tags = [CAUSE + cause] + [STATE + "running"] * (verb == "cancel")
    return [place.run for place in _walk(context.store, tags, until)][::-1]


def others(context: AppContext, cause: Cause) -> list[tuple[Cause, int]]:
    """The other causes of its runs, each with the number of runs that they share."""
    shared = context.store.overlaps(cause.id)
    found = [one for one in browse.causes(context) if one.id in shared] if shared else []
    return sorted(((one, shared[one.id]) for one in found), key=lambda pair: -pair[1])
