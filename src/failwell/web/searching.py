"""What the search box means: one thing for certain, or else a list of what fits."""

import re
from typing import NamedTuple

from markupsafe import Markup

from failwell.context import AppContext
from failwell.core.records import ERASED
from failwell.core.report import phrases
from failwell.engine import finding
from failwell.operate import browse
from failwell.operate.browse import Cause, Listed
from failwell.retention import keys
from failwell.store.interface import key

#: A shorter start of an id may as well be an order's number.
SURE_FROM = 8
#: The runs that are listed for the start of an id.
BY_ID = 10
#: Characters that an excerpt has before and after its first match.
_BEFORE, _AFTER = 60, 200


class Hit(NamedTuple):
    run: Listed
    #: Those of its ids that fit: its own, its steps' or its groups'. Empty for its key.
    ids: list[str]


class ById(NamedTuple):
    hits: list[Hit]
    causes: list[Cause]
    #: It is a key, a whole id, or long enough that it is nothing but the start of one.
    sure: bool
    more: bool = False

    @property
    def only(self) -> Hit | Cause | None:
        found: list[Hit | Cause] = [*self.hits, *self.causes]
        return found[0] if self.sure and len(found) == 1 and not self.more else None


def by_id(context: AppContext, typed: str) -> ById:
    store, tidy = context.store, typed.strip().strip("\"'")
    if not tidy:
        return ById([], [], sure=False)
    forms = finding.ids_of(typed)
    whole = {run: [form] for form in reversed(forms) for run in store.find(form, limit=BY_ID + 1)}
    holders = (keys.run_of(store, one) for one in {typed.strip(), tidy})
    whole = {run: list[str]() for run in holders if run} | whole
    if hits := _hits(context, whole):
        return ById(hits[:BY_ID], [], sure=True, more=len(hits) > BY_ID)
    # Counting the causes' runs is dear in SQL.
    fitting = {id for id in store.descriptions() if id.startswith(forms[-1])}
    causes = [one for one in browse.causes(context) if one.id in fitting] if fitting else []
    if causes and causes[0].id == forms[-1]:
        return ById([], causes, sure=True)
    starts = (key(tidy), key(tidy.lower()))
    runs = {run: None for one in {*starts} for run in store.find(one, True, BY_ID + 1)}
    ids = {
        run: sorted(id for id in store.ids(run) if id.startswith(starts)) for run in [*runs][:BY_ID]
    }
    more = max(len(runs), len(causes)) > BY_ID
    return ById(_hits(context, ids), causes[:BY_ID], len(tidy) >= SURE_FROM, more)


def _hits(context: AppContext, ids: dict[str, list[str]]) -> list[Hit]:
    heads = [head for head in context.store.heads([*ids]) if head.state != ERASED]
    heads.sort(key=lambda head: -head.updated)
    return [Hit(run, ids[run.id]) for run in browse.listed(context, heads)]


def excerpt(text: str, typed: str) -> Markup:
    """The part of a text that has the words that were typed, with those marked."""
    words = "|".join(map(re.escape, re.findall(r"[^\W_]+", typed)))
    pattern = re.compile(rf"(?<![^\W_])({words})(?![^\W_])", re.IGNORECASE)
    first = found.start() if (found := pattern.search(text)) else 0
    start, end = max(0, first - _BEFORE), first + _AFTER
    parts = pattern.split("…" * bool(start) + text[start:end] + "…" * (end < len(text)))
    forms = Markup("{}"), Markup("<mark>{}</mark>")
    return Markup().join(forms[at % 2].format(phrases.lines(part)) for at, part in enumerate(parts))
