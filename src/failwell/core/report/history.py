"""A run's attempts in the order that they happened, and the plan that they add up to."""

from collections import defaultdict
from typing import Any

from failwell.core import records
from failwell.core.canvas import UNLOCK, Node, join_id
from failwell.core.records import Record, Row
from failwell.core.report.graph import Graph

#: What reading a damaged record can raise.
DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, OSError)

_SHAPE: dict[str, type] = {
    **dict.fromkeys(("id", "task", "state", "sender", "seat", "gap"), str),
    **dict.fromkeys(("turn", "depth", "start", "end", "n"), int),
}


def _well_formed(row: Row) -> bool:
    complete = "id" in row and "task" in row and "state" in row
    return complete and all(isinstance(row[key], _SHAPE[key]) for key in row.keys() & _SHAPE.keys())


def _is_step(row: Row) -> bool:
    """Polling, publishing and resuming show only when they are what went wrong."""
    machinery = row["task"] == UNLOCK or row.get("publisher") or row.get("resumer")
    return not machinery or row["state"] in ("failed", "lost")


class History:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.graph = Graph()
        #: Each step's attempts, oldest first.
        self.attempts: dict[str, list[Row]] = defaultdict(list)
        #: Orders the siblings that no plan lists together.
        self.rank: dict[str, tuple[int, ...]] = {}
        self.gaps: list[str] = []
        self._turns = self._read()
        self._senders = {step_key: self._sender_of(step_key) for step_key in self._turns}
        self._depths: dict[str, int] = {}
        self._draw()

    def _read(self) -> dict[str, list[Row]]:
        attempt_numbers: dict[str, list[Row]] = defaultdict(list)
        for prefix in (records.ATTEMPT, records.GUESSED):
            for name, row in self.record.each(prefix).items():
                row["token"] = name.partition(":")[0]
                if not _well_formed(row):
                    self.record.damaged = True
                    continue
                attempt_numbers[row["token"]].append(row)
                if row.get("gap"):
                    self.gaps.append(row["gap"])
        seen = {
            rows[0]["id"]
            for step_key, rows in attempt_numbers.items()
            if step_key in self.record.step_states
        }
        for step_key in [
            step_key for step_key in attempt_numbers if step_key not in self.record.step_states
        ]:
            if (
                attempt_numbers[step_key][0]["id"] in seen
                and "start" not in attempt_numbers[step_key][0]
            ):
                del attempt_numbers[
                    step_key
                ]  # A guess about a step that has since shown up itself.
        for rows in attempt_numbers.values():
            rows.sort(key=lambda row: row.get("turn", 0))
        return dict(attempt_numbers)

    def _sender_of(self, step_key: str) -> Row | None:
        """The attempt that sent a token's first message."""
        other, _, rest = self._turns[step_key][0].get("sender", "").partition(":")
        if not other or other == step_key:
            return None
        if other not in self.record.step_states:
            self.gaps.append("The journal missed a step of this run.")
        attempt_number = rest.partition(":")[0]
        rows = self._turns.get(other, ())
        return next((row for row in rows if str(row.get("turn", 0)) == attempt_number), None)

    def _depth(self, step_key: str) -> int:
        """How many replacements led to a token. It orders them whatever the clocks say."""
        trail: list[str] = []
        link: str | None = step_key
        while link in self._turns and link not in self._depths:
            self._depths[link] = 0
            trail.append(link)
            link = (self._senders[link] or {}).get("token")
        for link in reversed(trail):
            depth = self._turns[link][0].get("depth", 0)
            if sender := self._senders[link]:
                depth = max(depth, self._depths[sender["token"]] + (sender["state"] == "replaced"))
            self._depths[link] = depth
        return self._depths.get(step_key, 0)

    def _draw(self) -> None:
        def order(step_key: str) -> tuple[int, float]:
            starts = (row["start"] for row in self._turns[step_key] if row.get("start"))
            return self._depth(step_key), min(starts, default=float("inf"))

        step_keys = [
            step_key
            for step_key in sorted(self._turns, key=order)
            if _is_step(self._turns[step_key][-1])
        ]
        self._draw_plans(step_keys)
        ranks: dict[str, tuple[int, ...]] = {}
        for step_key in step_keys:
            rows, sender = self._turns[step_key], self._senders[step_key]
            first, step_id = rows[0], rows[0]["id"]
            replacing = sender is not None and sender["state"] == "replaced"
            inherited = ranks.get(sender["token"], ()) if sender and replacing else ()
            ranks[step_key] = self.rank[step_id] = (*inherited, first.get("n", 0))
            self.attempts[step_id] += rows
            self.graph.tasks.setdefault(step_id, first["task"])
            if first.get("seat"):
                self.graph.add(Node(join_id(first["seat"]), None, [step_id]))
            if sender and _is_step(sender) and not replacing and not self.graph.before(step_id):
                self._hang_under(sender, first)
        self.graph.drop_idle_joins()

    def _hang_under(self, sender: Row, row: Row) -> None:
        """Places a step that no plan put after another."""
        # A member added with add_to_chord is its sender's sibling.
        sibling = (
            row.get("seat") and row["seat"] == sender.get("seat") and sender["state"] != "handed"
        )
        after = self.graph.before(sender["id"]) if sibling else [sender["id"]]
        self.graph.add(Node(row["id"], row["task"], after, bool(row.get("linked"))))

    def _draw_plans(self, step_keys: list[str]) -> None:
        entries: dict[str, list[str]] = defaultdict(list)
        for step_key in step_keys:
            if (sender := self._senders[step_key]) and sender["state"] == "replaced":
                entries[sender["token"]].append(self._turns[step_key][0]["id"])
        events: list[tuple[int, bool, Any, Any]] = [
            (self._depth(step_key), True, self._turns[step_key][0]["id"], ids)
            for step_key, ids in entries.items()
        ]
        for plan in self.record.each(records.PLAN).values():
            events.append((self._depth(str(plan.get("by"))), False, None, plan.get("nodes")))
        for depth, is_replacement, replaced, content in sorted(events, key=lambda event: event[:2]):
            try:
                if is_replacement:
                    self.graph.replace(replaced, content)
                    continue
                for name, task, after, linked in content:
                    self.graph.add(Node(str(name), task and str(task), after, linked), depth)
            except DAMAGE:
                self.record.damaged = True
