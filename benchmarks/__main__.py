"""Runs benchmarks by name, or all of them. Exits with 1 if one misses its target."""

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks import capacity, endurance, figures, loops, publishing, stalls, steps, width
from benchmarks.workloads import Effort
from support import forget_celery_environment

BESIDE_CELERY = {
    benchmark.__name__.replace("_", "-"): benchmark
    for benchmark in (
        steps.chain,
        steps.chord,
        steps.slow_chain,
        steps.lone_task,
        steps.watched_chain,
        steps.chain_postgres,
        steps.chord_postgres,
        publishing.delay,
        steps.stop,
        width.wide_chord,
        steps.long_chain,
        publishing.bulk_resume,
        endurance.soak,
        capacity.capacity,
        loops.each,
        stalls.stalls,
    )
}
#: Modules with a command line and a table of their own.
STANDALONE = {
    "listings": "benchmarks.listings",
    "search": "benchmarks.search",
    "test-mode": "benchmarks.test_mode",
}


def parse(argv):
    known = [f"  {name:<16}{one.__doc__}" for name, one in BESIDE_CELERY.items()]
    known += [f"  {name:<16}See python -m {module} --help." for name, module in STANDALONE.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["benchmarks:", *known]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes; targets do not count")
    parser.add_argument(
        "--rounds", type=int, help="rounds for each side; bulk-resume and soak have none"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full sizes")
    parser.add_argument("--output", type=Path, help="the JSON file to merge the figures into")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - {*BESIDE_CELERY, *STANDALONE}:
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}; --help lists them")
    if options.scale <= 0 or (options.rounds is not None and options.rounds < 1):
        parser.error("--rounds and --scale must be above zero")
    return options


def main(argv=None):
    options = parse(argv)
    forget_celery_environment()
    effort = Effort(options.smoke, options.rounds, options.scale)
    full = not options.smoke and options.scale == 1
    output = options.output or figures.FOLDER / ("results.json" if full else "trial.json")
    missed = []
    for name in options.names or [*BESIDE_CELERY, *STANDALONE]:
        if name in STANDALONE:
            if import_module(STANDALONE[name]).main([] if full else ["--smoke"]):
                missed.append(name)
            continue
        started = time.monotonic()
        found = BESIDE_CELERY[name](effort)
        seconds = round(time.monotonic() - started)
        print(figures.table(f"{name} ({seconds} s)", found), end="\n\n", flush=True)
        figures.save(output, name, found, seconds=seconds, **effort._asdict())
        if not options.smoke and any(figure.met is False for figure in found):
            missed.append(name)
    print(f"Figures are in {output}." + (f" Missed: {', '.join(missed)}." if missed else ""))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
