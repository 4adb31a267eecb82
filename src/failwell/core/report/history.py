"""A run's attempts in the order that they happened, and the plan that they add up to."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from failwell.core import records
from failwell.core.attempts import AttemptRecord
from failwell.core.canvas import Node, join_id
from failwell.core.records import Record
from failwell.core.report.graph import Graph

#: What reading a damaged record can raise.
DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, OSError)
_MISSED = "The journal missed a step of this run."


def _is_step(attempt: AttemptRecord) -> bool:
    """Polling, publishing and resuming show only when they are what went wrong."""
    return not attempt.is_machinery or attempt.state in ("failed", "lost", "cancelled")


class History:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.graph = Graph()
        #: By step id, oldest first.
        self.attempts: dict[str, list[AttemptRecord]] = defaultdict(list)
        #: Orders the siblings that no plan lists together.
        self.rank: dict[str, tuple[int, ...]] = {}
        self.gaps: list[str] = []
        self._by_key = self._read()
        self._senders = {step_key: self._sender_of(step_key) for step_key in self._by_key}
        self._depths: dict[str, int] = {}
        self._draw()
        self._add_the_unheard()

    def _read(self) -> dict[str, list[AttemptRecord]]:
        record = self.record
        found: dict[str, list[AttemptRecord]] = defaultdict(list)
        for attempt in (*record.attempts.values(), *record.guesses()):
            if attempt.id and attempt.task and attempt.state:
                found[attempt.step_key].append(attempt)
                self.gaps += [attempt.gap] if attempt.gap else []
            else:
                record.note_damage()
        seen = {own[0].id for step_key, own in found.items() if step_key in record.step_states}
        return {
            step_key: sorted(own, key=lambda attempt: attempt.attempt_number)
            for step_key, own in found.items()
            # Not a guess about a step that has since shown up itself.
            if step_key in record.step_states or own[0].start or own[0].id not in seen
        }

    def _sender_of(self, step_key: str) -> AttemptRecord | None:
        """The attempt that sent a step's first message."""
        other, _, rest = self._by_key[step_key][0].sender.partition(":")
        if not other or other == step_key:
            return None
        if other not in self.record.step_states:
            self.gaps.append(_MISSED)
        number = rest.partition(":")[0]
        attempts = self._by_key.get(other, ())
        return next((one for one in attempts if str(one.attempt_number) == number), None)

    def _depth(self, step_key: str) -> int:
        """How many replacements led to a step. It orders them whatever the clocks say."""
        trail: list[str] = []
        link = step_key
        while link in self._by_key and link not in self._depths:
            self._depths[link] = 0
            trail.append(link)
            link = sender.step_key if (sender := self._senders[link]) else ""
        for link in reversed(trail):
            depth = self._by_key[link][0].depth
            if sender := self._senders[link]:
                depth = max(depth, self._depths[sender.step_key] + (sender.state == "replaced"))
            self._depths[link] = depth
        return self._depths.get(step_key, 0)

    def _draw(self) -> None:
        def order(step_key: str) -> tuple[int, float]:
            starts = (one.start for one in self._by_key[step_key] if one.start)
            return self._depth(step_key), min(starts, default=float("inf"))

        keys = [key for key in sorted(self._by_key, key=order) if _is_step(self._by_key[key][-1])]
        self._draw_plans(keys)
        ranks: dict[str, tuple[int, ...]] = {}
        for step_key in keys:
            attempts, sender = self._by_key[step_key], self._senders[step_key]
            first = attempts[0]
            replacing = sender is not None and sender.state == "replaced"
            inherited = ranks.get(sender.step_key, ()) if sender and replacing else ()
            ranks[step_key] = self.rank[first.id] = (*inherited, first.position)
            self.attempts[first.id] += attempts
            self.graph.tasks.setdefault(first.id, first.task)
            if first.chord:
                self.graph.add(Node(join_id(first.chord), None, [first.id]))
            if sender and _is_step(sender) and not replacing and not self.graph.before(first.id):
                self._hang_under(sender, first)
        self.graph.merge_joins({join_id(own[0].chord) for own in self._by_key.values()})

    def _add_the_unheard(self) -> None:
        """Steps that only a note tells of. One with no place in the plan is set aside."""
        for step_id, note in self.record.carried.items():
            if step_id and note.task and not self.attempts.get(step_id):
                self.attempts[step_id] = [note]
                self.gaps.append(note.gap or _MISSED)
                if step_id not in self.graph.tasks:
                    self.graph.add(Node(step_id, note.task, (), linked=True))

    def _hang_under(self, sender: AttemptRecord, attempt: AttemptRecord) -> None:
        """Places a step that no plan put after another."""
        # A member added with add_to_chord is its sender's sibling.
        sibling = attempt.chord and attempt.chord == sender.chord and sender.state != "handed"
        after = self.graph.before(sender.id) if sibling else [sender.id]
        self.graph.add(Node(attempt.id, attempt.task, after, attempt.linked))

    def _draw_plans(self, step_keys: list[str]) -> None:
        """At each depth, the plans and then the replacements."""
        entries: dict[str, list[str]] = defaultdict(list)
        for step_key in step_keys:
            if (sender := self._senders[step_key]) and sender.state == "replaced":
                entries[sender.step_key].append(self._by_key[step_key][0].id)
        edits: list[tuple[int, Callable[[], None]]] = []
        for plan in self.record.each(records.PLAN).values():
            depth = self._depth(str(plan.get("by")))
            edits.append((depth, partial(self.graph.add_plan, plan.get("nodes", ()), depth)))
        for step_key, ids in entries.items():
            replace = partial(self.graph.replace, self._by_key[step_key][0].id, ids)
            edits.append((self._depth(step_key), replace))
        for _, edit in sorted(edits, key=lambda edit: edit[0]):
            try:
                edit()
            except DAMAGE:
                self.record.note_damage()
