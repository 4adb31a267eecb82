"""What a Redis user must be allowed. Redis checks a script's commands only as it comes to them."""

from collections.abc import Iterable

from redis import VERSION
from redis.exceptions import NoPermissionError, ResponseError

from failwell.store.redis.link import RedisConnections

#: In RESP3, which redis-py speaks from 5 on, a subscription's replies are pushed.
PUSHED = {"push_request": True} if VERSION >= (5,) else {}

# Each command is tried with these arguments, on a scratch key K. Only a refusal matters.
_READS = (
    "TIME, EVALSHA 0 0, EXISTS K, GET K, STRLEN K, HEXISTS K 0, HGET K 0, HGETALL K, HKEYS K, "
    "HLEN K, HMGET K 0, HSCAN K 0, HSTRLEN K 0, SCARD K, SMEMBERS K, SRANDMEMBER K, ZCARD K, "
    "ZCOUNT K 0 0, ZMSCORE K 0, ZRANDMEMBER K, ZRANGE K 0 0, ZRANGEBYLEX K - +, "
    "ZRANGEBYSCORE K 0 0, ZREVRANGE K 0 0, ZREVRANGEBYSCORE K 0 0, ZSCAN K 0, ZSCORE K 0"
)
_WRITES = (
    "SET K 0 EX 60, SETNX K 0, APPEND K 0, HDEL K 0, HINCRBY K 0 0, HSET K 0 0, SADD K 0, "
    "SREM K 0, ZADD K 0 0, ZREM K 0, ZREMRANGEBYRANK K 0 0, ZREMRANGEBYSCORE K 0 0, PEXPIRE K 0, "
    "UNLINK K, DEL K"
)
_SLOW_PROOF = "a killed worker may be noticed only after 8 leases"
#: What is lost without each. A subscription comes last, since it changes the connection.
_OPTIONAL = {
    "CLUSTER SLOTS": "a failover may not be followed",
    "INFO server": f"the journal's byte limit ignores maxmemory, and {_SLOW_PROOF}",
    "PUBSUB NUMSUB K": _SLOW_PROOF,
    "PING": _SLOW_PROOF,
    "SUBSCRIBE K": _SLOW_PROOF,
}


def _refused(link: RedisConnections, prefix: str, commands: Iterable[str]) -> list[str]:
    key, refused = f"{prefix}present:scratch", []
    tries = {one: [key if part == "K" else part for part in one.split()] for one in commands}
    line = link.line()
    try:
        line.send_packed_command(line.pack_commands(tries.values()), check_health=False)
        for command in tries:
            try:
                line.read_response(**PUSHED)
            except ResponseError as error:
                if isinstance(error, NoPermissionError) or "unknown command" in str(error):
                    refused.append(command)
    finally:
        line.disconnect()
    return refused


def _rules(commands: Iterable[str]) -> str:
    return " ".join(f"+{command.split()[0].lower()}" for command in commands)


def lacking(link: RedisConnections, prefix: str) -> str:
    """As ACL rules. Without one of these, a script would stop with half of its writes made."""
    refused = _refused(link, prefix, f"{_READS}, {_WRITES}".split(", "))
    # A user who may only read can leave nothing half done, and can still look at runs.
    return "" if ", ".join(refused) == _WRITES else _rules(refused)


def advice(link: RedisConnections, prefix: str, clustered: bool) -> list[tuple[str, str]]:
    """For a worker: what it loses, and the ACL rules that would give it that."""
    optional = [one for one in _OPTIONAL if clustered or not one.startswith("CLUSTER")]
    found: dict[str, list[str]] = {}
    for command in _refused(link, prefix, [*_WRITES.split(", "), *optional]):
        rule = {"CLUSTER SLOTS": "+cluster|slots", "SUBSCRIBE K": f"+subscribe &{prefix}*"}
        loss = _OPTIONAL.get(command, "nothing can be recorded")
        found.setdefault(loss, []).append(rule.get(command) or _rules([command]))
    return [(loss, " ".join(rules)) for loss, rules in found.items()]
