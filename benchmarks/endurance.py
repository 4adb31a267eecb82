"""Whether a worker and the journal stop growing."""

import math

import redis

from benchmarks.figures import Figure
from benchmarks.meters import resident_bytes
from benchmarks.rig import Side
from benchmarks.workloads import Workload, chain_of, noop_chain
from failwell.settings import Settings
from support import wait_for

MB = 1024**2
BATCHES = 40
#: 48 chains of three steps, one that fails at its second, and one that stops there.
STEPS_IN_MIX = 148
#: In MB, for all of a worker's processes. A leak of 40 bytes a task is more than this.
FLAT = 5


def soak(effort):
    """200,000 tasks through one worker, with the default caps. One chain in 25 fails or stops."""
    batch = math.ceil(effort.size(200_000, 1) / BATCHES / STEPS_IN_MIX)
    batches = 5 if effort.smoke else BATCHES
    # Plain Celery is only the yardstick here, so it gets a fifth of the tasks.
    with Side(False) as side:
        plain_tasks, plain = _memory(side, max(2, batches // 5), batch)
    with Side(True) as side:
        tasks, ours = _memory(side, batches, batch)
        bounds = Settings()
        side.settle()
        wait_for(lambda: side.runs("succeeded") <= bounds.keep_succeeded, what="the pruning")
        runs, size = side.runs("succeeded"), _journal_bytes(side)
    return [
        Figure("tasks", "", None, tasks),
        Figure("tasks of plain Celery", "", None, plain_tasks),
        Figure("worker's memory at the end", "MB", plain[-1], ours[-1]),
        Figure("its growth after the first fifth", "MB", _growth(plain), _growth(ours), FLAT),
        Figure("successful runs in the journal", "runs", None, runs, bounds.keep_succeeded),
        Figure("journal's size in Redis", "MB", None, size / MB, bounds.byte_budget(0) / MB),
    ]


def _memory(side, batches, batch):
    """The number of tasks that ran, and the worker's memory after each batch."""
    works = [
        noop_chain(3, 48 * batch),
        Workload(chain_of("noop", "fragile", "noop"), 2, batch),
        Workload(chain_of("noop", "leave", "noop"), 2, batch),
    ]
    steps, samples = sum(work.steps * work.count for work in works), []
    side.start_worker()
    for _ in range(batches):
        for work in works:
            work.publish(side)
        side.wait_for_steps(steps)
        samples.append(resident_bytes(side.worker.pid) / MB)
    return steps * batches, samples


def _growth(samples):
    return samples[-1] - samples[max(0, len(samples) // 5 - 1)]


def _journal_bytes(side):
    """By Redis's own count, and not the journal's estimate."""
    with redis.Redis.from_url(side.servers[0].url) as client:
        pipeline = client.pipeline(transaction=False)
        for key in client.scan_iter("failwell:*", count=1000):
            pipeline.memory_usage(key, samples=0)
        return sum(filter(None, pipeline.execute()))
