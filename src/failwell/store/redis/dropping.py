"""Takes runs out of Redis, with their entries in every index and their share of its usage."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from failwell.core.records import worker_of
from failwell.core.states import RUN_STATES
from failwell.store.interface import (
    ALL,
    CAUSE,
    DISMISSED,
    OF_A_CAUSE,
    SAVED,
    STATE,
    TASK,
    UNSUCCESSFUL,
)
from failwell.store.redis.calls import SEP, Calls, Command, Guarded, number
from failwell.store.redis.runs import StoredRun
from failwell.store.redis.transaction import forget_if_unused


def drop(calls: Calls, runs: Sequence[StoredRun], tag: str | None = None) -> int:
    """Those that are as they were read, and still have ``tag``. Says how many."""
    if len(runs) > 1 and all(run.hash.get("state") == "succeeded" for run in runs):
        # These seldom change, and together they take a third of the commands.
        guards = [guard for run in runs for guard in run.unchanged]
        commands, causes = _dropping(calls, runs, tag)
        if calls.commit([Guarded(guards, commands), *map(forget_if_unused, causes)])[0]:
            return len(runs)
    writes, causes = [], set()
    for run in runs:
        commands, its_causes = _dropping(calls, [run], tag)
        causes |= its_causes
        # Another worker may have been first. Only the one that takes it off the index goes on.
        first: list[tuple[str, Command]] = [("1", ("ZREM", f"tag:{tag}", run.id))] if tag else []
        writes.append(Guarded([*run.unchanged, *first], commands))
    return sum(calls.commit([*writes, *map(forget_if_unused, causes)])[: len(writes)])


def _dropping(
    calls: Calls, runs: Sequence[StoredRun], tag: str | None
) -> tuple[list[Command], set[str]]:
    """The commands, and the tags of the runs' causes."""
    commands: list[Command] = []
    members, freed, causes = defaultdict[str, list[str]](list), Counter[str](), set[str]()
    for run in runs:
        if "state" in run.hash:
            tags = [STATE + run.hash["state"], *run.tags]
            size, blob_size = number(run.hash.get("size")), number(run.hash.get("blob_size"))
            commands += _releasing(run)
        else:
            tags, size, blob_size, listed = _traces(calls, run)
            commands += [("SET", "scrub", "0", "NX")] if listed else []
        causes.update(one for one in tags if one.startswith(CAUSE))
        for one in {*tags, ALL, UNSUCCESSFUL, SAVED, DISMISSED, tag or ALL}:
            members[f"tag:{one}"].append(run.id)
        members["due"].append(run.id)
        members["ids"] += [f"{id}{SEP}{run.id}" for id in run.ids]
        commands += [("UNLINK", f"run:{run.id}"), ("UNLINK", f"saved:{run.id}")]
        freed.update(rows=max(size, 0), saved=max(blob_size, 0))
    for key, own in members.items():
        commands += [("ZREM", key, *own[at : at + 1000]) for at in range(0, len(own), 1000)]
    commands += [("HINCRBY", "usage", part, -amount) for part, amount in freed.items() if amount]
    return commands, causes


def _releasing(run: StoredRun) -> Iterator[Command]:
    record = run.record() if run.hash["state"] == "running" else None
    for step_key, step in record.step_states.items() if record else ():
        if step.busy:
            yield "SREM", f"held:{worker_of(step.owner)}", f"{run.id}{SEP}{step_key}"


def _traces(calls: Calls, run: StoredRun) -> tuple[list[str], int, int, bool]:
    """A run that was evicted or damaged cannot say where it is indexed, nor how large it was."""
    causes, counters, (rows, saved), listed, has_blobs, runs, with_blobs = calls.query(
        ("HKEYS", "causes"),
        ("HKEYS", "counters"),
        ("HMGET", "usage", "rows", "saved"),
        *(("ZSCORE", f"tag:{tag}", run.id) for tag in (ALL, SAVED)),
        *(("ZCARD", f"tag:{tag}") for tag in (ALL, SAVED)),
    )
    tags = [*run.tags, *(STATE + state for state in RUN_STATES)]
    tags += [prefix + cause for cause in causes for prefix in OF_A_CAUSE]
    tags += [TASK + counter.partition(" ")[2] for counter in counters]
    size = number(rows) // runs if listed else 0
    return tags, size, number(saved) // with_blobs if has_blobs else 0, bool(listed)
