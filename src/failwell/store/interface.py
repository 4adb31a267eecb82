"""The journal's interface. Each operation is atomic and safe to repeat.

A store raises ``JournalUnavailable`` when its server does not answer. Times are milliseconds on
the store's own clock.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from failwell.core.records import Head, Record
from failwell.core.step import CRASHED as CRASHED
from failwell.core.step import OVERTAKEN as OVERTAKEN
from failwell.core.step import RELEASED as RELEASED
from failwell.core.step import RETRIED as RETRIED
from failwell.core.step import Change as Change
from failwell.core.step import Claim as Claim
from failwell.core.step import Close as Close
from failwell.core.step import Swap as Swap
from failwell.core.step import Write as Write

# Tags index runs by the time of their last change of state. A store keeps these up by itself:
ALL = "all"
UNSUCCESSFUL = "unsuccessful"  # ended, in any state but succeeded
SAVED = "saved"  # ended, has blobs, and is not packed
DISMISSED = "dismissed"  # ended, and has the field of that name
STATE = "state:"
# and is given these:
TASK = "task:"
CAUSE = "cause:"
# A run that ends by a cause again gets two more for it: one that moves on with the cause's own,
# and one that keeps the time which that had at first.
AGAIN = "again:"
FIRST = "first:"
OF_A_CAUSE = (CAUSE, AGAIN, FIRST)
#: A dismissed run keeps that first time here, in case it comes back. All four are of one length.
ASIDE = "aside:"


def tags_with(
    tags: Sequence[str], causes: Iterable[str], ends: bool, dismissed: bool = False
) -> list[str]:
    """A run's tags, once these are all its causes."""
    found = [tag for tag in tags if not tag.startswith((*OF_A_CAUSE, ASIDE))]
    for cause in sorted(causes):
        again = FIRST + cause in tags or ASIDE + cause in tags or (ends and CAUSE + cause in tags)
        found += [prefix + cause for prefix in (OF_A_CAUSE if again else (CAUSE,))]
    if dismissed:
        found += [ASIDE + tag[len(CAUSE) :] for tag in tags if tag.startswith(CAUSE)]
    return found


def backdated(old: Sequence[str], new: Iterable[str]) -> dict[str, str]:
    """The added tags that take the time of an old one, each with that one."""
    added = (tag for tag in new if tag.startswith((FIRST, ASIDE)) and tag not in old)
    return {
        tag: next(one for kind in (FIRST, ASIDE, CAUSE) if (one := kind + tag[len(CAUSE) :]) in old)
        for tag in added
    }


def key(text: str) -> str:
    """An id or tag as the stores index it."""
    if text.isascii() and text.isprintable() and len(text) <= 300:
        return text
    return "".join(char if char.isprintable() else "?" for char in text[:300])


class Verdict(NamedTuple):
    #: False if the step has run or is running elsewhere, or was given up.
    granted: bool
    cancelled: bool = False
    deaths: str = ""
    #: The journal had lost this later step's run. The same claim with a plan makes it findable.
    unplanned: bool = False
    #: It was refused while somebody was ending the step, in a run that is cancelled.
    being_halted: bool = False
    #: It took the step from an owner that was ending it, and may be about to close it.
    was_ending: bool = False


class Tombstone(NamedTuple):
    """What is left of a step or a fence that has been pruned. It refuses what they refused."""

    run: str
    name: str
    #: The last attempt that is over.
    attempt_number: int
    until: int


#: Beside its tombstones, a run that goes may have a memo to change.
Remains = Tombstone | Swap
TombstonesOf = Callable[[Record], Iterable[Remains]]


class MemoMoved(Exception):
    """Nothing was written, since a memo was not as its swap expected."""


class Updated(NamedTuple):
    version: int
    #: The causes that had no run before, or none that joined within ``Change.quiet_for``.
    opened: list[str]
    #: The run has ended, and the journal is over its limit.
    full: bool = False


class Orphan(NamedTuple):
    run: str
    step_key: str
    owner: str


class Place(NamedTuple):
    """A run in a tag's index. A newer one is the greater."""

    at: int
    run: str


class CauseEntry(NamedTuple):
    id: str
    info: str
    runs: int
    first: int
    last: int


class Usage(NamedTuple):
    #: An estimate.
    bytes: int
    #: The part of it that is blobs.
    saved: int = 0
    #: Redis's own limit and eviction policy. SQL has no limit, and ``None`` here.
    maxmemory: int | None = None
    policy: str = ""
    #: The parts of ``bytes`` that are running runs, going by a sample, and tombstones.
    running: int = 0
    tombstones: int = 0


class Losses(NamedTuple):
    """The failed runs that were dropped for want of room, since the journal began."""

    runs: int = 0
    last: int = 0


class Store(Protocol):
    def claim(self, claim: Claim) -> Verdict:
        """Takes a step for an owner. Never reopens a closed one.

        A run that is made by any write but its first step's claim is finished by ``SWEEP``.
        """

    def begin_ending(
        self,
        run: str,
        step_key: str,
        attempt_number: int,
        owner: str,
        lease: int,
        take_from: str | None = None,
        fence: bool = True,
    ) -> Verdict:
        """Wins the right to end an attempt; only one owner can. See ``BeginEnding``."""

    def close(self, close: Close) -> bool:
        """Opens the children and closes this step. True if the caller must end the run."""

    def load(self, run: str) -> Record | None: ...

    def blobs(self, run: str, names: Sequence[str]) -> dict[str, bytes]: ...

    def update(self, run: str, change: Change, version: int | None = None) -> Updated | None:
        """``None`` if the run is gone or no longer at ``version``.

        Only a change that names a version counts as activity, and moves the version on.
        """

    def find(self, id: str, prefix: bool = False, limit: int = 10) -> list[str]:
        """The runs that have this id, newest first; or some with an id that starts with it."""

    def ids(self, run: str) -> list[str]:
        """Those under which ``find`` gives a run."""

    def forbid(self, ids: Sequence[str], forbidden: bool = True) -> None:
        """Cancels any run that turns out to have one of these ids."""

    def memo(self, kind: str, name: str) -> str:
        """Empty if there is none."""

    def swap_memos(self, swaps: Sequence[Swap]) -> list[bool]:
        """Each by itself. Says which were made."""

    def due_memos(self, kind: str, limit: int, hold: int) -> dict[str, str]:
        """Those that are due, by name. Nobody else is given them for ``hold``."""

    def add_revokes(self, ids: Sequence[str], keep: int) -> None:
        """Remembers for ``keep`` that Celery has revoked these ids."""

    def revokes(self) -> dict[str, int]:
        """Those ids, each with the time for which it is still remembered."""

    def beat(self, worker_id: str, info: str, lease: int) -> None:
        """Says that a worker is alive for ``lease`` more. With 0 it has gone.

        Blanks the memo of its silence.
        """

    def workers(self) -> dict[str, str]:
        """The live workers' info by their ids."""

    def lease_end(self, worker_id: str) -> int:
        """As its last sign of life has set it; 0 if there is no record of one."""

    def orphaned(self, limit: int) -> list[Orphan]:
        """The steps held by workers whose lease has run out."""

    def held(self, worker_id: str) -> list[Orphan]:
        """The steps that one worker holds, whatever its lease."""

    def due(self, limit: int, hold: int) -> list[Head]:
        """The runs to sweep now. Nobody else is given them for ``hold``."""

    def tagged(
        self, tags: Sequence[str], since: int = 0, limit: int = 50, offset: int = 0
    ) -> list[Head]:
        """The runs that have all these tags, newest first."""

    def heads(self, runs: Sequence[str]) -> list[Head]:
        """Of those that exist, in this order."""

    def walk(self, tags: Sequence[str], since: int, after: Place | None, limit: int) -> list[Place]:
        """The next runs that have all these tags, newest first. Only the end gives none."""

    def cuttings(self, runs: Sequence[str]) -> list[str]:
        """Each run's searchable texts, as ``core/search/texts.py`` reads them."""

    def first_cuttings(self, runs: Sequence[str]) -> list[str]:
        """At least the first of them, first. Of a large run, the first of some of its steps."""

    def count(self, tags: Sequence[str], edges: Sequence[int] = (0,)) -> list[list[int]]:
        """For each tag, its runs from each edge up to the next; the last bucket has no end."""

    def causes(self) -> list[CauseEntry]: ...

    def overlaps(self, cause: str) -> dict[str, int]:
        """The other causes of its runs, each with the number of runs that the two share."""

    def descriptions(self) -> dict[str, str]:
        """Those of the causes, by id. A cause that has just lost its last run may be among them."""

    def redescribe(self, cause: str, old: str, new: str) -> None:
        """Only if its description is still ``old``."""

    def counters(self) -> dict[str, int]: ...

    def trim(
        self,
        tag: str,
        keep: int | None,
        age: int | None,
        limit: int,
        tombstones_of: TombstonesOf | None = None,
    ) -> int:
        """Drops a tag's oldest runs, beyond ``keep`` or ``age``. Says how many.

        A run that is running stays. ``tombstones_of`` gives what each run leaves behind.
        """

    def drop(self, run: str, seen: Record | None = None) -> bool:
        """With ``seen``, only if the run has neither moved on nor been cancelled since."""

    def add_tombstones(self, remains: Sequence[Remains], /) -> None: ...

    def tombstoned(self, run: str, names: Sequence[str]) -> set[str]:
        """Those of the names that have a tombstone."""

    def expire_tombstones(self, before: int, room: int) -> int:
        """Drops those that end ``before``. Says how many more had to go to fit Redis's ``room``."""

    def pack(self, age: int, limit: int) -> int:
        """Shrinks unsuccessful runs that ended ``age`` ago, on Redis. Says how many it saw to.

        They read and change as before.
        """

    def tidy(self, age: int) -> None:
        """Forgets forbidden ids older than ``age``, and dead workers that hold nothing."""

    def set_budget(self, room: int, limit: int) -> None:
        """Sets the bytes of Redis past which waiting claims go unwritten, and endings are full."""

    def add_losses(self, runs: int) -> None: ...

    def losses(self) -> Losses: ...

    def namespaces(self) -> list[str]:
        """Those on this server that have running runs."""

    def usage(self) -> Usage: ...

    def now(self) -> int: ...

    def disconnect(self) -> None: ...
