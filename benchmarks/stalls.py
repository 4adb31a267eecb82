"""What the checks for stalls cost the broker, by Redis's own count of its commands.

Each queue's first run is started. The rest are copies of its record and its message.
"""

import time

import redis

import failwell
from benchmarks.figures import Figure
from benchmarks.rig import Side
from failwell.context import AppContext
from failwell.core.records import STARTED
from failwell.core.step import Start
from failwell.core.ticket import run_id
from failwell.engine.stalls.queues import LOOKS
from failwell.operate import browse
from support import wait_for

QUEUES = 4
#: In seconds: between two looks at a queue; and for how long the commands are counted.
INTERVAL, WINDOW = 1, 12
#: What a worker sends while it has nothing to do, and what the counting itself sends.
_IDLE = {f"cmdstat_{name}" for name in ("brpop", "ping", "info")}


def stalls(effort):
    """The broker's calls while 1,000 runs, and then 100,000, wait in queues with no consumer."""
    window = 2 if effort.smoke else WINDOW
    few, many = (effort.size(runs, 8) for runs in (1000, 100_000))
    base, calls = _calls_a_look(few, window), _calls_a_look(many, window)
    return [
        Figure(f"{few:,} steps: calls a queue and interval", "calls", None, base),
        Figure(f"{many:,} steps: the same", "calls", None, calls, 25),
    ]


def _calls_a_look(runs, window):
    """The journal and the results are elsewhere, so the count is the broker's alone."""
    settings = {
        "failwell_stalled_after": INTERVAL * LOOKS,
        "failwell_lease": 3,
        "result_backend": "cache+memory://",
    }
    with Side(True, results="apart", settings=settings) as side:
        broker = side.enter_context(redis.Redis.from_url(side.servers[0].url))
        for number in range(QUEUES):
            _fill(side, broker, f"idle{number}", runs // QUEUES)
        side.start_worker("-Q", "celery")
        wait_for(lambda: _stalled(side), 120, "the first stall")
        before, stalled, began = _calls(broker), _stalled(side), time.monotonic()
        time.sleep(window)
        calls, looks = _calls(broker) - before, (time.monotonic() - began) / INTERVAL
        if side.runs("running") != runs // QUEUES * QUEUES or _stalled(side) == stalled < runs // 2:
            raise RuntimeError("runs were dropped, or none was judged while the calls were counted")
        return calls / looks / QUEUES


def _fill(side, broker, queue, runs):
    step = side.app.tasks["shop.orders.tasks.reserve_stock"].s(1).set(queue=queue)
    first = side.store.load(side.store.find(failwell.start(step, app=side.app).id)[0])
    [(_, waiting)] = first.open_attempts()
    copy = {
        "record": first.latest(waiting.sender_key).dump(),
        "children": {waiting.step_key: waiting.dump()},
        "blobs": side.store.blobs(first.head.id, [*first.blobs]),
        "fields": {STARTED: first.fields[STARTED]},
    }
    for _ in range(runs - 1):
        side.store.close(Start(run_id(), waiting.sender_key, 0, "copy.0", **copy, lease=3000))
    broker.lpush(queue, *[broker.lindex(queue, 0)] * (runs - 1))


def _calls(broker):
    return sum(
        one["calls"] for name, one in broker.info("commandstats").items() if name not in _IDLE
    )


def _stalled(side):
    return sum(cause.runs for cause in browse.causes(AppContext.of(side.app)))
