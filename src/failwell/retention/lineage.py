"""A task may replace itself, or send its own id, for ever. Its record keeps the first round and
the latest ones, as it does for retries.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from failwell.core import records
from failwell.core.attempts import AttemptRecord, changed
from failwell.core.records import Record

_WELL = ("succeeded", "replaced", "handed")


@dataclass
class Fold:
    """What leaves a record."""

    step_keys: set[str] = field(default_factory=set)
    ids: list[str] = field(default_factory=list)
    #: ``None`` for those that go. A record whose sender goes is hung under the first round.
    fields: dict[str, str | None] = field(default_factory=dict)


def fold(record: Record) -> Fold:
    attempts: dict[str, list[AttemptRecord]] = defaultdict(list)
    for attempt in record.attempts.values():
        if attempt.step_key in record.step_states:
            attempts[attempt.step_key].append(attempt)
    tree = _Tree(record, attempts)
    anchors = tree.spent_rounds()
    found = Fold(set(anchors))
    for name, attempt in record.attempts.items():
        anchor = anchors.get(tree.sender.get(attempt.step_key, ""))
        if attempt.step_key in anchors:
            found.fields[name] = None
        elif anchor and attempt.sender_key in anchors:
            sender = f"{anchor}:{record.step_states[anchor].attempt_number}"
            found.fields[name] = changed(attempt, sender=sender).dump()
    planned = {True: set[str](), False: set[str]()}
    for name, plan in record.each(records.PLAN).items():
        if goes := plan.get("by") in anchors:
            found.fields[records.PLAN + name] = None
        planned[goes].update(str(node[0]) for node in plan.get("nodes", ()))
    for name in record.fields:
        of_a_step = name.startswith((records.FENCE, records.LATE, records.PROGRESS))
        if of_a_step and name.split(":")[1] in anchors:
            found.fields[name] = None
    gone = _ids(one for step_key in anchors for one in attempts[step_key])
    kept = _ids(one for step_key in attempts.keys() - anchors.keys() for one in attempts[step_key])
    found.ids = sorted(gone - kept - planned[False] - {record.head.id})
    return found


def _ids(attempts: Iterable[AttemptRecord]) -> set[str]:
    return {id for one in attempts for id in (one.id, one.group, one.chord) if id}


class _Tree:
    """Who sent whom."""

    def __init__(self, record: Record, attempts: dict[str, list[AttemptRecord]]) -> None:
        self.record = record
        self.sender: dict[str, str] = {}
        self.sent: dict[str, list[str]] = defaultdict(list)
        self.by_id: dict[str, set[str]] = defaultdict(set)
        for step_key, own in attempts.items():
            senders = {one.sender_key for one in own}
            self.sender[step_key] = sender = min(senders - {step_key, ""}, default="")
            self.sent[sender].append(step_key)
            self.by_id[own[0].id].add(step_key)

    def spent_rounds(self) -> dict[str, str]:
        """Each step key that can go, and the first round of its step, which stays."""
        anchors: dict[str, str] = {}
        for rounds in self.by_id.values():
            line = self.line(rounds) if len(rounds) > 2 * records.KEPT_ATTEMPTS else []
            if len(line) > records.KEPT_ATTEMPTS:
                old = self.between(line[0], line[-records.KEPT_ATTEMPTS])
                anchors |= {step_key: line[0] for step_key in old if self.is_spent(step_key)}
        for step_key in anchors:
            while anchors[step_key] in anchors:
                anchors[step_key] = anchors[anchors[step_key]]
        return anchors

    def line(self, rounds: set[str]) -> list[str]:
        """The longest line of descent among these, oldest first."""
        stack = [
            (step_key, 0) for step_key, sender in self.sender.items() if sender not in self.sender
        ]
        most, last = 0, ""
        while stack:
            step_key, depth = stack.pop()
            if (depth := depth + (step_key in rounds)) > most:
                most, last = depth, step_key
            stack += [(child, depth) for child in self.sent[step_key]]
        line = []
        while last in self.sender:
            line += [last] if last in rounds else []
            last = self.sender[last]
        return line[::-1]

    def between(self, first: str, last: str) -> list[str]:
        """All that descends from ``first``, but not from ``last``."""
        found = [first]
        for step_key in found:
            found += [child for child in self.sent[step_key] if child != last]
        return found[1:]

    def is_spent(self, step_key: str) -> bool:
        """It went well, and no step that it sent will write its name again."""
        step_keys, attempt = self.record.step_states, self.record.latest(step_key)
        well = attempt.state in _WELL and not attempt.cut
        well = well and not (attempt.undo and attempt.state == "succeeded")
        well = well and records.MESSAGE + step_key not in self.record.blobs
        return well and all(
            step_keys[one].status == records.CLOSED for one in [step_key, *self.sent[step_key]]
        )
