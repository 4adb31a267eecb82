"""One event on Redis: its view and its edit as a request to ``lua/commit.lua``."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from failwell.core.records import ERASED, MESSAGE, STEP, StepState, attempt_field, worker_of
from failwell.core.step import (
    Claim,
    Close,
    Edit,
    Event,
    Progress,
    RunView,
    Start,
    Update,
    View,
    Write,
    consulted,
)
from failwell.store.commit import Committed
from failwell.store.interface import (
    ALL,
    CAUSE,
    DISMISSED,
    FIRST,
    SAVED,
    STATE,
    UNSUCCESSFUL,
    MemoMoved,
    backdated,
    tags_with,
)
from failwell.store.redis import memos, swap, tombstones
from failwell.store.redis.calls import NOW, SEP, Arguments, Calls, Command, FromNow, Guarded
from failwell.store.redis.runs import PACKED, StoredRun, ids_field, run_view
from failwell.store.redis.swap import QUEUED, Result

_ALWAYS_READ = ("book", "state", "tags", "task", "blob_size", PACKED)
_RUNNING, _NO_PROGRESS = RunView("running"), Progress()

Request = dict[str, object]


class ResultExists(Exception):
    """Nothing was written: a result that is already there is Celery's to judge."""


class RedisTransaction:
    def __init__(
        self,
        calls: Calls,
        event: Event,
        remembered: View | None,
        load_unpacked: Callable[[str], StoredRun],
        result: Result | None = None,
    ) -> None:
        self._calls, self._event, self._run, self._result = calls, event, event.run, result
        self._guess, self._load_unpacked = remembered, load_unpacked
        self._entries, self._tombstones = consulted(event)
        #: The run's tags as they are stored, once they have been read.
        self._tags: str | None = None

    def guess(self) -> View | None:
        event = self._event
        if isinstance(event, Claim):
            if event.seems_first:
                self._guess = View()
            else:
                queued = StepState(event.attempt_number).pack() if event.attempt_number else QUEUED
                self._guess = View(_RUNNING, {STEP + event.step_key: queued})
        elif isinstance(event, Update):
            if not event.change.step_states:
                self._guess = self._guess or View(_RUNNING)
            elif event.version is None:
                self._guess = None  # Nothing says that the caller has just loaded the run.
        elif type(event) is Start:
            self._guess = View()
        return self._guess

    def read(self) -> View:
        arguments, request = self._expecting(View())
        request["read_only"] = True
        return self._found(self._calls.script("commit", arguments, request)[0])

    def commit(self, view: View, edit: Edit) -> Committed | View:
        event, calls, short = self._event, self._calls, None
        if view is self._guess and isinstance(event, (Claim, Close)):
            short = swap.arguments(calls.prefix, event, view, edit, self._result)
        if short:
            reply = calls.run("swap", *short)
        else:
            arguments, request = self._expecting(view, edit)
            self._add_writes(arguments, request, view, edit)
            reply = calls.script("commit", arguments, request)
        if isinstance(reply, bytes):
            return Committed(_after(reply))
        if reply is None:
            raise MemoMoved if edit.memos else ResultExists
        if len(reply) == 1:
            return self._found(reply[0])
        after, replies, over_limit = reply
        opened = [
            cause for cause, runs in zip(edit.causes or (), replies, strict=False) if not runs
        ]
        return Committed(_after(after), opened, bool(over_limit) and _ends(edit.state))

    def _expecting(self, view: View, edit: Edit | None = None) -> tuple[Arguments, Request]:
        """Only what the decision depends on is compared, so siblings do not get in its way."""
        event, run = self._event, self._run
        arguments = Arguments(self._calls.prefix, f"run:{run}", f"saved:{run}", "usage")
        expected = {name: view.entries.get(name, False) for name in self._entries}
        expected["state"], expected[PACKED] = view.run.state or False, False
        request: Request = {"expected": expected, "names": [*_ALWAYS_READ, *self._entries]}
        if isinstance(event, Update):
            if event.version is not None:
                request["version"] = view.run.version
            if edit and (edit.causes is not None or _ends(edit.state)):
                stored = self._stored_tags(view)
                expected["tags"] = stored if stored or self._tags == "" else False
            return arguments, request
        step = self._entries[0]
        # A child may be claimed before its parent's close has queued it, to the same effect.
        if view is self._guess and view.entries.get(step) == QUEUED:
            request["or_absent"], request["open_if_absent"] = step, [step]
        if isinstance(event, Claim) or step not in view.entries:
            request["tombstones_unless"] = step
            request["tombstones"] = places = {}
            for name in self._tombstones:
                key, mark = tombstones.place(run, name)
                last = view.tombstones.get(name, False)
                places[name] = last, arguments.key(key), arguments.value(mark)
        ids = event.ids if isinstance(event, Write) else ()
        if ids or not view.run.state:
            request["forbidden"] = view.forbidden, arguments.key("forbidden"), [*ids, run]
        if isinstance(event, Claim) and event.waiting:
            request["full"] = (view.full,)
        return arguments, request

    def _stored_tags(self, view: View) -> str:
        return _joined(view.run.tags) if self._tags is None else self._tags

    def _found(self, reply: bytes) -> View:
        found = json.loads(reply.decode(errors="surrogateescape"))
        stored = {name: value for name, value in found["stored"].items() if value is not False}
        if PACKED in stored:
            self._load_unpacked(self._run)
            return self.read()
        self._tags = stored.get("tags")
        last = {name: found.get(f"~{name}", False) for name in self._tombstones}
        return View(
            run_view(stored.get("book", ""), stored.get("state", ""), self._tags or ""),
            {name: stored[name] for name in self._entries if name in stored},
            {name: number for name, number in last.items() if number is not False},
            found.get("forbidden", False),
            found.get("full", False),
        )

    def _add_writes(self, arguments: Arguments, request: Any, view: View, edit: Edit) -> None:
        run, event = self._run, self._event
        put = {name: False if value is None else value for name, value in edit.fields.items()}
        commands: list[Command | Guarded] = []
        if isinstance(event, Update):
            request["with_replies"] = True
            commands += self._updating(request, put, view, edit)
        for step_key, new in edit.step_states.items():
            put[STEP + step_key] = new.pack()
            commands += _holding(f"{run}{SEP}{step_key}", view.step(step_key), new, edit.lease)
        if edit.count:
            commands.append(("HINCRBY", "counters", edit.count, "1"))
        groups: list[tuple[str | int, ...]] = [
            (name, value, 0) for name, value in (edit.new_fields or {}).items()
        ]
        if edit.task:
            groups.append(("task", edit.task, 0))
        if edit.ids:
            [(name, text)] = ids_field(edit.ids).items()
            groups.append((name, text, len(text) + len(edit.ids) * (len(run) + 110)))
            commands += _indexing(run, edit.ids, view.forbidden)
        if edit.children:
            messages = edit.child_messages or {}
            groups += [
                (STEP + child, QUEUED, 0, attempt_field(child, 0), record)
                + ((MESSAGE + child, arguments.value(messages[child])) if child in messages else ())
                for child, record in edit.children.items()
            ]
            request["grouped_bytes"] = sum(map(len, messages.values()))
            request.setdefault("open_if_absent", []).extend(STEP + one for one in edit.children)
        request["groups"] = groups
        request["names"] += (*put, *(group[0] for group in groups))
        request["put"], request["commands"] = put, arguments.commands(commands)
        if edit.memos:
            request["memos"] = arguments.command(memos.together(edit.memos))
        self._add_blobs(arguments, request, edit)
        self._add_progress(arguments, request, view, edit)
        if self._result and edit.active:
            key, value, _ = self._result
            places = arguments.foreign_key(key), arguments.value(value)
            request["result"] = *places, *swap.expiry(self._result)

    def _add_blobs(self, arguments: Arguments, request: Request, edit: Edit) -> None:
        if blobs := {name: arguments.value(blob) for name, blob in edit.blobs.items() if blob}:
            request["blobs"] = blobs
        if dropped := [name for name in edit.blobs if name not in blobs]:
            request["dropped_blobs"] = dropped

    def _add_progress(self, arguments: Arguments, request: Request, view: View, edit: Edit) -> None:
        run = view.run
        regroups = edit.causes or edit.fields.get(DISMISSED)
        of_causes = _with_causes(run.tags, edit) if regroups and edit.causes is not None else ()
        if tags := [*edit.tags, *of_causes]:
            request["id"] = self._run
            request["tags"] = [(tag, arguments.key(f"tag:{tag}")) for tag in tags]
        if edit.opened:
            request["opened"] = edit.opened
        if edit.finish_by_at_least:
            request["finish_by_at_least"] = edit.finish_by_at_least
        if edit.cancelled is not None:
            request["cancelled"] = int(edit.cancelled)
        if not edit.active:
            request["passive"] = True
        if edit.progress != _NO_PROGRESS or regroups:
            request["progress"] = self._progress(arguments, run, edit, edit.progress)
        if edit.if_none_open and edit.children and view is self._guess:
            request["at_zero"] = {}  # Unlikely with children, so that is left to a conflict.
        elif edit.if_none_open:
            expected = f"{run.finish_by} {run.cancelled:d}{self._stored_tags(view)}"
            progress = self._progress(arguments, run, edit, edit.if_none_open)
            request["at_zero"] = progress | {"expected": expected}

    def _progress(
        self, arguments: Arguments, run: RunView, edit: Edit, progress: Progress
    ) -> Request:
        state, due, finish_by = progress
        request: Request = {} if finish_by is None else {"finish_by": finish_by}
        commands: list[Command | Guarded] = []
        if state:
            request |= {"state": state, "drop_blobs": state == "succeeded"}
            commands += _retagging(self._run, run.state, state, _kept(run.tags, edit))
        if edit.causes is not None:
            commands += self._first_times(run.tags, edit)
        if edit.fields.get(DISMISSED):
            commands.append(("ZADD", f"tag:{DISMISSED}", NOW, self._run))
        if due is not None and due < 0:
            commands.append(("ZREM", "due", self._run))
        elif due is not None:
            commands.append(("ZADD", "due", FromNow(due), self._run))
        request["commands"] = arguments.commands(commands)
        return request

    def _first_times(self, tags: Sequence[str], edit: Edit) -> Iterator[Command]:
        for tag, source in backdated(tags, _with_causes(tags, edit)).items():
            [at] = self._calls.query(("ZSCORE", f"tag:{source}", self._run))
            yield "ZADD", f"tag:{tag}", at or NOW, self._run

    def _updating(
        self, request: Request, put: dict[str, str | bool], view: View, edit: Edit
    ) -> Iterator[Command | Guarded]:
        run, causes = self._run, edit.causes or {}
        # These come first: ``commit`` looks for their replies.
        since = FromNow(-edit.quiet_for)
        yield from (("ZCOUNT", f"tag:{CAUSE}{cause}", since, "+inf") for cause in causes)
        kept = _kept(view.run.tags, edit)
        for tag in set(view.run.tags).difference(kept):
            put["tags"] = _joined(kept) or False
            yield "ZREM", f"tag:{tag}", run
            if tag.startswith(CAUSE):
                yield forget_if_unused(tag)
        yield from (("HSET", "causes", cause, info) for cause, info in causes.items())
        if edit.summary is not None:
            put["summary"] = edit.summary
        if edit.forget_ids:
            stored = self._load_unpacked(run)
            put |= {name: ids or False for name, ids in stored.without_ids(edit.forget_ids).items()}
            listed = set(stored.ids).intersection(edit.forget_ids)
            request["grown"] = -sum(len(id) + len(run) + 111 for id in listed)
            yield from (("ZREM", "ids", f"{id}{SEP}{run}") for id in edit.forget_ids)


def forget_if_unused(cause_tag: str) -> Guarded:
    forget: Command = ("HDEL", "causes", cause_tag.removeprefix(CAUSE))
    return Guarded([("0", ("ZCARD", f"tag:{cause_tag}"))], [forget])


def _after(reply: bytes) -> RunView:
    book, state, tags = reply.decode("utf-8", "surrogateescape").split("\n", 2)
    open_steps, version, finish_by, cancelled, _ = book.split(" ", 4)
    listed = tags.split(SEP)[1:]
    return RunView(state, int(open_steps), int(version), int(finish_by), cancelled == "1", listed)


def _ends(state: str | None) -> bool:
    return state not in (None, "running")


def _joined(tags: Sequence[str]) -> str:
    return SEP.join(("", *tags))


def _with_causes(tags: Sequence[str], edit: Edit) -> list[str]:
    return tags_with(tags, edit.causes or (), _ends(edit.state), bool(edit.fields.get(DISMISSED)))


def _kept(tags: Sequence[str], edit: Edit) -> Sequence[str]:
    if edit.state == ERASED:
        return ()
    if edit.causes is None:
        return tags
    return [tag for tag in _with_causes(tags, edit) if tag in tags]


def _holding(member: str, old: StepState | None, new: StepState, lease: int) -> Iterator[Command]:
    """Keeps up the index of the steps that each worker holds."""
    if old and old.busy:
        yield "SREM", f"held:{worker_of(old.owner)}", member
    if new.busy:
        worker_id = worker_of(new.owner)
        yield "SADD", f"held:{worker_id}", member
        # A claim is a sign of life too.
        yield "ZADD", "leases", FromNow(lease), worker_id


def _indexing(run: str, ids: Sequence[str], forbidden: bool) -> Iterator[Command]:
    for start in range(0, len(ids), 500):
        page = ids[start : start + 500]
        yield "ZADD", "ids", *(part for id in page for part in ("0", f"{id}{SEP}{run}"))
        if forbidden:
            yield "ZREM", "forbidden", *page


def _retagging(run: str, old: str, new: str, tags: Sequence[str]) -> Iterator[Command | Guarded]:
    yield ("ZREM", f"tag:{ALL}", run) if new == ERASED else ("ZADD", f"tag:{ALL}", NOW, run)
    if old:
        gone = (STATE + old, UNSUCCESSFUL, SAVED, DISMISSED) if _ends(old) else (STATE + old,)
        yield from (("ZREM", f"tag:{tag}", run) for tag in gone)
    yield "ZADD", f"tag:{STATE}{new}", NOW, run
    if _ends(new):
        yield from (("ZADD", f"tag:{tag}", NOW, run) for tag in tags if not tag.startswith(FIRST))
    if new not in ("running", "succeeded", ERASED):
        yield "ZADD", f"tag:{UNSUCCESSFUL}", NOW, run
        yield Guarded([("1", ("EXISTS", f"saved:{run}"))], [("ZADD", f"tag:{SAVED}", NOW, run)])
