"""Times a three-step chain in the test mode. Exits with 1 if it misses its target."""

import argparse
import statistics
import sys
import time

import celery

import failwell
from failwell.testing import Worker

TARGET_MS = 20


def measure(rounds):
    """Milliseconds for each round: the chain alone, and with a worker's start and end."""
    app = celery.Celery("bench", broker="memory://", set_as_current=False)
    failwell.install(app)

    @app.task(shared=False)
    def increment(number):
        return number + 1

    chains, wholes = [], []
    for start in range(rounds):
        entered = time.perf_counter()
        with Worker(app):
            sent = time.perf_counter()
            result = (increment.s(start) | increment.s() | increment.s()).delay()
            value = result.get()
            chains.append(1000 * (time.perf_counter() - sent))
        wholes.append(1000 * (time.perf_counter() - entered))
        if value != start + 3:
            raise AssertionError(f"The chain gave {value} for {start}")
    return chains, wholes


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.test_mode", description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--smoke", action="store_true", help="3 rounds; the target does not count")
    options = parser.parse_args(argv)
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    chains, wholes = measure(3 if options.smoke else options.rounds)
    print(f"test mode, Celery {celery.__version__}, {len(chains)} rounds, in ms")
    print(f"{'':<34}{'median':>8}{'p95':>8}{'first':>8}")
    for name, times in (("three-step chain", chains), ("with the worker's start and end", wholes)):
        high = statistics.quantiles(times, n=20, method="inclusive")[-1]
        print(f"{name:<34}{statistics.median(times):>8.1f}{high:>8.1f}{times[0]:>8.1f}")
    met = statistics.median(chains) < TARGET_MS
    print(f"Target, a median chain under {TARGET_MS} ms: {'met' if met else 'missed'}\n")
    return 0 if met or options.smoke else 1


if __name__ == "__main__":
    sys.exit(main())
