"""A task may replace itself, or send its own id, for ever. Its record keeps the first round and
the latest ones, as it does for retries.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from failwell.core import records
from failwell.core.records import Record, Row, dump

_WELL = ("succeeded", "replaced", "handed")


@dataclass
class Fold:
    """What leaves a record."""

    step_keys: set[str] = field(default_factory=set)
    ids: list[str] = field(default_factory=list)
    #: ``None`` for those that go. A row whose sender goes is hung under the first round.
    fields: dict[str, str | None] = field(default_factory=dict)


def fold(record: Record) -> Fold:
    rows: dict[str, dict[str, Row]] = defaultdict(dict)
    for name, row in record.each(records.ATTEMPT).items():
        if (step_key := name.partition(":")[0]) in record.step_states:
            rows[step_key][records.ATTEMPT + name] = row
    tree = _Tree(record, rows)
    anchors = tree.spent_rounds()
    found = Fold(set(anchors))
    for step_key, own in rows.items():
        anchor = anchors.get(tree.sender[step_key])
        for name, row in own.items():
            if step_key in anchors:
                found.fields[name] = None
            elif anchor and row.get("sender", "").partition(":")[0] in anchors:
                found.fields[name] = dump(
                    row | {"sender": f"{anchor}:{record.step_states[anchor].attempt_number}"}
                )
    planned = {True: set[str](), False: set[str]()}
    for name, plan in record.each(records.PLAN).items():
        if goes := plan.get("by") in anchors:
            found.fields[records.PLAN + name] = None
        planned[goes].update(str(node[0]) for node in plan.get("nodes", ()))
    for name in record.fields:
        if name.startswith((records.FENCE, records.LATE)) and name.split(":")[1] in anchors:
            found.fields[name] = None
    gone = _ids(row for step_key in anchors for row in rows[step_key].values())
    kept = _ids(row for step_key in rows.keys() - anchors.keys() for row in rows[step_key].values())
    found.ids = sorted(gone - kept - planned[False] - {record.head.id})
    return found


def _ids(rows: Iterable[Row]) -> set[str]:
    return {str(row[key]) for row in rows for key in ("id", "group", "seat") if key in row}


class _Tree:
    """Who sent whom."""

    def __init__(self, record: Record, rows: dict[str, dict[str, Row]]) -> None:
        self.record = record
        self.sender: dict[str, str] = {}
        self.sent: dict[str, list[str]] = defaultdict(list)
        self.by_id: dict[str, set[str]] = defaultdict(set)
        for step_key, own in rows.items():
            senders = {str(row.get("sender", "")).partition(":")[0] for row in own.values()}
            self.sender[step_key] = sender = min(senders - {step_key, ""}, default="")
            self.sent[sender].append(step_key)
            self.by_id[str(next(iter(own.values())).get("id"))].add(step_key)

    def spent_rounds(self) -> dict[str, str]:
        """Each token that can go, and the first round of its step, which stays."""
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
        step_keys, row = self.record.step_states, self.record.row(step_key)
        well = row.get("state") in _WELL and "cut" not in row
        well = well and records.MESSAGE + step_key not in self.record.blobs
        return well and all(
            step_keys[one].status == records.CLOSED for one in [step_key, *self.sent[step_key]]
        )
