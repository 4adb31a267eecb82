"""Memos on Redis: for each kind, a hash of their values and an index of when they are due."""

from collections.abc import Iterator, Sequence

from failwell.core.step import Swap
from failwell.store.redis.calls import NOW, Calls, Command, FromNow, Guarded, readable
from failwell.store.redis.runs import pairs


def together(swaps: Sequence[Swap]) -> Guarded:
    """All of them, or none."""
    expected = [(one.old, ("HGET", f"memos:{one.kind}", one.name)) for one in swaps]
    return Guarded(expected, [command for one in swaps for command in _writes(one)])


def _writes(swap: Swap) -> Iterator[Command]:
    values = f"memos:{swap.kind}"
    if swap.new:
        yield "HSET", values, swap.name, swap.new
        yield "ZADD", f"{values}:due", FromNow(swap.due), swap.name
    else:
        yield "HDEL", values, swap.name
        yield "ZREM", f"{values}:due", swap.name


class RedisMemos:
    _calls: Calls

    def memo(self, kind: str, name: str) -> str:
        return readable(self._calls.query(("HGET", f"memos:{kind}", name))[0] or "")

    def swap_memos(self, swaps: Sequence[Swap]) -> list[bool]:
        return self._calls.commit([together([one]) for one in swaps])

    def due_memos(self, kind: str, limit: int, hold: int) -> dict[str, str]:
        values, index = f"memos:{kind}", f"memos:{kind}:due"
        page: Command = ("ZRANGEBYSCORE", index, "-inf", NOW, "WITHSCORES", "LIMIT", 0, limit)
        due = pairs(*self._calls.query(page))
        holds = [
            Guarded([(when, ("ZSCORE", index, name))], [("ZADD", index, FromNow(hold), name)])
            for name, when in due.items()
        ]
        names = [name for name, won in zip(due, self._calls.commit(holds), strict=True) if won]
        found = self._calls.query(*(("HGET", values, name) for name in names))
        return {name: value or "" for name, value in zip(names, found, strict=True)}
