"""A run's plan: pieced together from what its workers wrote, and folded into a tree."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from failwell.core.canvas import Node
from failwell.core.report.run import Branch, Fork, Step

#: In a plan, what the first undos come after.
UNDO_ROOT = "join undo"


class Graph:
    def __init__(self) -> None:
        #: ``None`` for a chord's join.
        self.tasks: dict[str, str | None] = {}
        self.after: dict[str, dict[str, None]] = defaultdict(dict)
        self.linked: set[str] = set()
        self._depths: dict[str, int] = {}
        #: What each replaced step came after.
        self._moved: dict[str, set[str]] = {}

    def add(self, node: Node, depth: int = 0) -> None:
        """A replacement composes the rest of its chain anew, so a deeper plan overrides."""
        self.tasks[node.id] = node.task
        if node.after and self._moved.get(node.id) == set(node.after):
            return  # That plan is from before this step's own replacement.
        if node.task and node.after and depth > self._depths.setdefault(node.id, depth):
            self._depths[node.id] = depth
            self.after.pop(node.id, None)
        self.after[node.id].update(dict.fromkeys(name for name in node.after if name != node.id))
        if node.linked:
            self.linked.add(node.id)

    def add_plan(self, nodes: Iterable[Node], depth: int) -> None:
        for name, task, after, linked in nodes:
            self.add(Node(str(name), task and str(task), after, linked), depth)

    def merge_joins(self, started: Container[str]) -> None:
        """A chord gets a new id each time that Celery composes it, and keeps its members."""
        joins = [name for name, task in self.tasks.items() if task is None]
        join_of: dict[str, str] = {}
        renamed: dict[str, str] = {}
        for join in sorted(joins, key=lambda name: name not in started):
            members = self.after[join]
            same = next((join_of[one] for one in members if one in join_of), join)
            join_of.update(dict.fromkeys(members, same))
            if same != join:
                renamed[join] = same
                self.after[same].update(self.after.pop(join))
        for name, before in self.after.items() if renamed else ():
            self.after[name] = {renamed.get(one, one): None for one in before}
        used = {name for before in self.after.values() for name in before}
        self.tasks = {name: task for name, task in self.tasks.items() if task or name in used}

    def replace(self, step_id: str, entries: Iterable[str]) -> None:
        """Puts a replacement's first steps where the step was. Its last step keeps the id."""
        if others := [entry for entry in entries if entry != step_id]:
            before = self.after.pop(step_id, {})
            self._moved.setdefault(step_id, set(before))
            for entry in others:
                self.after[entry].update(before)

    def before(self, name: str) -> list[str]:
        return [other for other in self.after.get(name, ()) if other in self.tasks]

    def split(self, root: str) -> tuple["Graph", "Graph"]:
        """What does not come after that node, and what does."""
        later: dict[str, list[str]] = defaultdict(list)
        for name in self.tasks:
            for other in self.before(name):
                later[other].append(name)
        below, left = {root}, [root]
        while left:
            left += (new := set(later[left.pop()]) - below)
            below |= new
        parts = Graph(), Graph()
        for name, task in self.tasks.items():
            part = parts[name in below]
            part.tasks[name], part.after[name] = task, self.after[name]
        return parts

    def tree(self, steps: Mapping[str, Step], rank: Mapping[str, tuple[int, ...]]) -> Branch:
        """``rank`` orders the siblings that no plan lists together."""
        return _Folder(self, steps, rank).fold()


@dataclass
class _Path:
    items: Branch
    #: The node that this path ran into, which other paths lead to as well.
    waits_for: str | None = None
    #: How many of that node's edges come from this path.
    edges: int = 1


class _Folder:
    def __init__(
        self, graph: Graph, steps: Mapping[str, Step], rank: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.steps = steps
        self.next: dict[str, list[str]] = defaultdict(list)
        self.edges: dict[str, int] = {}
        self.seen: set[str] = set()
        for name in sorted(graph.tasks, key=lambda name: rank.get(name, ())):
            before = graph.before(name)
            self.edges[name] = len(before)
            for other in before:
                self.next[other].append(name)

    def fold(self) -> Branch:
        try:
            items = _merge(self._fan_out([name for name, n in self.edges.items() if not n]))
        except RecursionError:
            return list(self.steps.values())
        # Only a plan with gaps leaves anything over.
        return items + [step for name, step in self.steps.items() if name not in self.seen]

    def _follow(self, name: str, items: Branch) -> _Path:
        while True:
            self.seen.add(name)
            if name in self.steps:
                items.append(self.steps[name])
            own = [after for after in self.next[name] if self.edges[after] == 1]
            shared = [after for after in self.next[name] if self.edges[after] > 1]
            if len(own) == 1 and not shared:
                name = own[0]
                continue
            paths = self._fan_out(own)
            waits = [_Path([], after) for after in shared] + [p for p in paths if p.waits_for]
            join = waits[0].waits_for if waits else None
            edges = sum(path.edges for path in waits if path.waits_for == join)
            return _Path(items + _merge(paths), join, edges)

    def _fan_out(self, names: list[str]) -> list[_Path]:
        """Follows each branch. Those that meet are joined once the last has arrived."""
        paths: dict[int, _Path] = {}
        waiting: dict[str, list[int]] = defaultdict(list)
        arrived: dict[str, int] = defaultdict(int)
        for position, name in enumerate(names):
            slot = position
            paths[slot] = self._follow(name, [])
            while (join := paths[slot].waits_for) is not None:
                waiting[join].append(slot)
                arrived[join] += paths[slot].edges
                if arrived[join] < self.edges[join] or join in self.seen:
                    break
                slots = sorted(waiting.pop(join))
                slot = slots[0]
                paths[slot] = self._follow(join, _merge([paths.pop(index) for index in slots]))
        return [paths[slot] for slot in sorted(paths)]


def _merge(paths: list[_Path]) -> Branch:
    branches = [path.items for path in paths if path.items]
    return [Fork(branches)] if len(branches) > 1 else [item for one in branches for item in one]
