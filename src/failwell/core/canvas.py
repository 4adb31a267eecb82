"""The one canvas walker: what follows a step, read from the signatures in its message."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Sig = Mapping[str, Any]
#: Celery takes one signature wherever it takes a list of them.
Signatures = Sig | Iterable[Sig] | None
#: A message's headers and body as Celery hands them to a task.
Request = Mapping[str, Any]

UNLOCK = "celery.chord_unlock"
#: The kinds of signature that are made of others.
COMPOSITE = ("chain", "group", "chord")


class ChordSlot(NamedTuple):
    """A step's place in the header of a chord that has already started."""

    group: str
    position: int | None
    body: Sig


class Leaf(NamedTuple):
    id: str
    task: str
    signature: Sig
    chord_slot: ChordSlot | None

    @property
    def options(self) -> Mapping[str, Any]:
        return self.signature.get("options") or {}


class Node(NamedTuple):
    """A step of a plan; or, with no task, the point where a chord's header joins."""

    id: str
    task: str | None
    after: Sequence[str]
    #: Set for a ``link`` callback, whose value is not the workflow's.
    linked: bool = False


def listed(value: Signatures) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, Mapping) else list(value)


def plain_copy(value: Any) -> Any:
    """A signature's own ``deepcopy`` shares its members, which must stay as they are."""
    if isinstance(value, dict):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_copy(item) for item in value]
    return value


def members(signature: Sig) -> list[Sig]:
    """The parts of a chain or group, or the header of a chord."""
    kwargs = signature.get("kwargs") or {}
    tasks = kwargs.get("header", kwargs.get("tasks"))
    if isinstance(tasks, Mapping) and tasks.get("subtask_type") == "group":
        return members(tasks)
    return listed(tasks)


def chord_slot_of(group: object, position: int | None, body: Sig | None) -> ChordSlot | None:
    return ChordSlot(str(group), position, body) if body and group else None


class _Place(NamedTuple):
    """Where in a canvas the walk has found a signature."""

    slot: ChordSlot | None = None
    #: In the header of a chord that has not started: nobody is counting its parts.
    unstarted: bool = False
    linked: bool = False


_TOP, _LINKED = _Place(), _Place(linked=True)


@dataclass
class Walk:
    """The steps that run next, up to the chords that have already started."""

    leaves: list[Leaf] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    #: The id of the group that was last walked, if it has one.
    _last_group: str | None = None

    @property
    def ids(self) -> set[str]:
        return {*(leaf.id for leaf in self.leaves), *self.groups}

    def follow(
        self, after: list[str], links: Signatures, chain: Signatures, linked: bool = False
    ) -> list[str]:
        for callback in listed(links):
            self.visit(callback, after, _LINKED)
        for signature in reversed(listed(chain)):
            after = self.visit(signature, self._joined(after), _LINKED if linked else _TOP)
        return after

    def visit(self, signature: Sig, after: list[str], place: _Place = _TOP) -> list[str]:
        """Records a signature and returns the steps that it ends with."""
        options = signature.get("options") or {}
        own = (options.get("group_id"), options.get("group_index"), options.get("chord"))
        if not place.unstarted and (slot := chord_slot_of(*own)):
            place = _Place(slot, linked=place.linked)
        kind = signature.get("subtask_type")
        if kind == "chain":
            parts, earlier = members(signature), _Place(None, place.unstarted, place.linked)
            for index, part in enumerate(parts, 1):
                after = self.visit(
                    part, self._joined(after), place if index == len(parts) else earlier
                )
        elif kind == "group":
            group = self._note_group(options)
            after, self._last_group = self._fan_out(signature, after, place), group
        elif kind == "chord":
            after = self._chord(signature, after, place)
        elif options.get("task_id"):
            step_id, task = str(options["task_id"]), str(signature.get("task"))
            self.leaves.append(Leaf(step_id, task, signature, place.slot))
            self.nodes.append(Node(step_id, task, after, place.linked))
            after = [step_id]
        if options.get("link") or options.get("chain"):
            return self.follow(after, options.get("link"), options.get("chain"), place.linked)
        return after

    def _joined(self, ends: list[str]) -> list[str]:
        """A group that something follows is sent as a chord's header."""
        if len(ends) < 2:
            return ends
        self.nodes.append(join := Node(join_id(self._last_group or ends[0]), None, ends))
        return [join.id]

    def _fan_out(self, signature: Sig, after: list[str], place: _Place) -> list[str]:
        ends = [end for member in members(signature) for end in self.visit(member, after, place)]
        return list(dict.fromkeys(ends)) or after

    def _chord(self, signature: Sig, after: list[str], place: _Place) -> list[str]:
        kwargs = signature["kwargs"]
        header = kwargs.get("header")
        options = (header if isinstance(header, Mapping) else signature).get("options") or {}
        ends = self._fan_out(signature, after, _Place(unstarted=True, linked=place.linked))
        if group := self._note_group(options):
            self.nodes.append(Node(join_id(group), None, ends))
            ends = [join_id(group)]
        return self.visit(kwargs["body"], ends, place) if kwargs.get("body") else ends

    def _note_group(self, options: Mapping[str, Any]) -> str | None:
        if not options.get("task_id"):
            return None
        self.groups.append(str(options["task_id"]))
        return self.groups[-1]


def join_id(group: str) -> str:
    """The plan's name for a chord's join. Celery can give a group and its body the same id."""
    return f"join {group}"


def following(step_id: str, request: Request) -> Walk:
    """What a message's callbacks and chain lead to."""
    walk = Walk()
    walk.follow([step_id], request.get("callbacks"), request.get("chain"))
    return walk


def body_of(group: str, body: Sig) -> Walk:
    """A chord's body and what it leads to."""
    walk = Walk()
    walk.visit(body, [join_id(group)])
    return walk


def joins(slots: Sequence[ChordSlot | None]) -> list[ChordSlot]:
    """One slot for each chord among these."""
    return list({slot.group: slot for slot in slots if slot}.values())


def chords_around(walk: Walk, own: ChordSlot | None = None) -> Iterator[tuple[ChordSlot, Walk]]:
    """The started chords around a step, innermost first, each with what its body leads to."""
    for slot in joins([own, *(leaf.chord_slot for leaf in walk.leaves)]):
        body = body_of(slot.group, slot.body)
        yield slot, body
        yield from chords_around(body)


def parts(signature: Sig) -> Iterator[Sig]:
    """A signature and every signature inside it, errbacks aside."""
    yield signature
    options = signature.get("options") or {}
    inside = [*listed(options.get("link")), *listed(options.get("chain"))]
    if signature.get("subtask_type") in COMPOSITE:
        inside += members(signature) + listed(signature["kwargs"].get("body"))
    else:
        inside += listed(options.get("chord"))
    for part in inside:
        yield from parts(part)


def nested(signature: Sig) -> Iterator[Sig]:
    """A signature and those that it is made of, without what its options lead to."""
    yield signature
    if signature.get("subtask_type") in COMPOSITE:
        for part in members(signature) + listed(signature["kwargs"].get("body")):
            yield from nested(part)


def openers(body: Sig) -> Iterator[Sig]:
    """The signatures whose errbacks are due when a chord cannot start this body."""
    yield body
    kind = body.get("subtask_type")
    if kind == "chord":
        inside = listed(body["kwargs"].get("body"))
    elif kind in ("chain", "group"):
        inside = members(body)[: 1 if kind == "chain" else None]
    else:
        return
    for part in inside:
        yield from openers(part)


def is_call_of(signature: Sig, call: Sig) -> bool:
    """Whether a call is that of a signature, with at most a result put before its arguments."""
    if signature.get("task") != call.get("task"):
        return False
    own, given = list(signature.get("args") or ()), list(call.get("args") or ())
    same_args = given == own or (given[1:] == own and not signature.get("immutable"))
    return same_args and (signature.get("kwargs") or {}) == (call.get("kwargs") or {})


def errback_key(errback: Sig) -> str:
    """Equal for the copies that Celery makes of one errback."""
    return repr((errback.get("task"), list(errback.get("args") or ()), errback.get("kwargs") or {}))


def drop_errbacks(signature: Sig, keys: Container[str]) -> None:
    """Takes those with these keys off a signature and all that it is made of."""
    for part in nested(signature):
        if errbacks := listed(part["options"].get("link_error")):
            kept = [one for one in errbacks if errback_key(one) not in keys]
            part["options"]["link_error"] = kept


def errbacks_of(body: Sig, around: Sig | None = None) -> list[Sig]:
    """A chord body's errbacks, each once; with those of the group ``around`` it."""
    found = {
        errback_key(errback): errback
        for signature in (*openers(body), around or body)
        for errback in listed((signature.get("options") or {}).get("link_error"))
    }
    return list(found.values())
