"""``Run`` and ``Step``: a report."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime

from failwell.core.causes import Error
from failwell.core.redaction.redact import one_line, shorten
from failwell.core.report.stall import Stall
from failwell.core.states import WENT_WRONG, RunState, StepStatus


@dataclass(frozen=True)
class AttemptReport:
    task: str
    #: A step state; or ``retried``, ``replaced`` or ``requeued`` if another attempt follows.
    state: str
    worker: str | None = None
    started: datetime | None = None
    ended: datetime | None = None
    error: Error | None = None


@dataclass(frozen=True)
class FailedItem:
    key: str
    #: Only a loop's first failures keep their own error; later ones get the first of their cause.
    error: Error


@dataclass(frozen=True)
class HistoryEntry:
    #: Such as ``resume``, ``correct``, ``cancel`` or ``dismiss``.
    action: str
    at: datetime
    by: str
    #: Short and redacted.
    detail: str = ""


@dataclass
class Step:
    id: str
    task: str
    state: StepStatus = "pending"
    error: Error | None = None
    worker: str | None = None
    started: datetime | None = None
    ended: datetime | None = None
    attempts: list[AttemptReport] = field(default_factory=list)
    #: Short and redacted.
    arguments: str = ""
    #: It failed or stopped under ``allow_failure``, and the workflow went on.
    allowed: bool = False
    #: It succeeded, but cleared the rest of its chain.
    cut: bool = False
    #: Counts from its ``each`` loops: succeeded, stopped, failed and passed_over. While it runs,
    #: those so far, with the total if that is known.
    items: dict[str, int] = field(default_factory=dict)
    failed_items: list[FailedItem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> RunState:
        """The state that this step alone would give its run."""
        if self.allowed:
            return "succeeded" if self.state == "stopped" else "partial"
        if self.cut:
            return "stopped"
        return WENT_WRONG.get(self.state) or ("partial" if self.failed_items else "succeeded")

    @property
    def halts(self) -> bool:
        """Whether it keeps the steps after it from running."""
        return self.outcome not in ("succeeded", "partial")

    @property
    def holds_up(self) -> bool:
        """Of an undo: whether it keeps the roll-back from going on."""
        return self.outcome != "succeeded" and not self.allowed

    def as_dict(self) -> dict[str, object]:
        return asdict(self, dict_factory=jsonable)


@dataclass
class Fork:
    """Branches that run side by side."""

    branches: list["Branch"]


Branch = list[Step | Fork]


@dataclass
class Run:
    id: str
    state: RunState
    #: In workflow order.
    steps: list[Step]
    #: The first step that went wrong in the way that the run's state names.
    cause: Step | None
    #: The steps as the workflow arranges them.
    tree: Branch
    started: datetime
    ended: datetime | None
    #: The id of the run whose task started this one.
    parent: str | None = None
    #: The ``key`` that ``start`` was given.
    key: str | None = None
    resumes: int = 0
    dismissed: bool = False
    #: What people did to it, oldest first.
    history: list[HistoryEntry] = field(default_factory=list)
    #: Why it cannot advance, while it is ``running``.
    stalled: Stall | None = None
    #: Set when the journal missed part of the run; ``notes`` says what.
    gaps: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        """The number of steps in each state."""
        return dict(Counter(step.state for step in self.steps))

    def as_dict(self) -> dict[str, object]:
        """The report in JSON's types."""
        own = {name: value for name, value in vars(self).items() if name != "tree"}
        return jsonable(own.items()) | {
            "steps": [step.as_dict() for step in self.steps],
            "cause": self.cause and self.cause.as_dict(),
            "history": [asdict(entry, dict_factory=jsonable) for entry in self.history],
            "stalled": self.stalled and jsonable(vars(self.stalled).items()),
            "counts": self.counts,
        }

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.state}, {len(self.steps)} steps>"

    def __str__(self) -> str:
        head = f"run {self.id} {self.state}" + (f", key {self.key}" if self.key else "")
        lines = [head, *_branch(self.tree, ""), *self.notes]
        return "\n".join(map(one_line, lines))


def jsonable(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    return {
        name: value.isoformat() if isinstance(value, datetime) else value for name, value in pairs
    }


WIDE = 12


def steps_in(branch: Branch) -> Iterator[Step]:
    for item in branch:
        if isinstance(item, Step):
            yield item
        else:
            for inner in item.branches:
                yield from steps_in(inner)


def fold(fork: Fork, limit: int = WIDE, sought: str = "") -> tuple[list[Branch], dict[str, int]]:
    """The branches worth showing of a wide fork, and the states of the steps left out."""
    if len(fork.branches) <= limit:
        return fork.branches, {}

    def interest(index: int) -> int:
        steps = list(steps_in(fork.branches[index]))
        if any(step.id == sought for step in steps):
            return -1
        if any(step.outcome != "succeeded" for step in steps):
            return 0
        return 1 if any(step.state == "running" for step in steps) else 2

    ranked = sorted(range(len(fork.branches)), key=interest)
    hidden = Counter(s.state for i in ranked[limit - 1 :] for s in steps_in(fork.branches[i]))
    return [fork.branches[index] for index in sorted(ranked[: limit - 1])], dict(hidden.items())


def _branch(branch: Branch, indent: str) -> Iterator[str]:
    yield from _lines([_item(item) for item in branch], indent)


def _lines(entries: list[list[str]], indent: str = "") -> Iterator[str]:
    for position, (first, *rest) in enumerate(entries, 1):
        last = position == len(entries)
        yield indent + ("└─ " if last else "├─ ") + first
        yield from (indent + ("   " if last else "│  ") + line for line in rest)


def _item(item: Step | Fork) -> list[str]:
    if isinstance(item, Step):
        return _step(item)
    shown, hidden = fold(item)
    entries = [
        _item(branch[0]) if len(branch) == 1 else ["chain", *_branch(branch, "")]
        for branch in shown
    ]
    if hidden:
        entries.append(["and " + ", ".join(f"{n} more {state}" for state, n in hidden.items())])
    return [f"group of {len(item.branches)}", *_lines(entries)]


def _step(step: Step) -> list[str]:
    call = f"{step.task}({step.arguments})" if step.arguments else step.task
    line = f"{call} {step.state}" + (", allowed" if step.allowed else "")
    if step.error:
        line += f": {shorten(str(step.error), 200)}"
    items = [f"item {item.key}: {shorten(str(item.error), 200)}" for item in step.failed_items[:5]]
    if len(step.failed_items) > len(items):
        items.append(f"and {len(step.failed_items) - len(items)} more failed items")
    if step.items and step.state in ("running", "lost"):
        items.insert(0, _progress(step.items))
    return [line, *items, *step.notes]


def _progress(counts: dict[str, int]) -> str:
    ended = {name.replace("_", " "): n for name, n in counts.items() if n and name != "total"}
    total = f" of {counts['total']:,}" if "total" in counts else ""
    parts = ", ".join(f"{n:,} {name}" for name, n in ended.items())
    return f"items so far: {sum(ended.values()):,}{total}" + (f" ({parts})" if parts else "")
