"""make chaos-undo ARGS="--workflows 1000 --seed 7"."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from chaos.undo.driver import Trial


def main():
    parser = argparse.ArgumentParser(prog="make chaos-undo")
    parser.add_argument("--setup", choices=("redis", "rabbitmq"), default="redis")
    parser.add_argument("--workflows", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kill-every", type=float, default=6, metavar="SECONDS")
    options = parser.parse_args()
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-undo-")), time.monotonic()
    with Trial(folder, options.setup, options.seed, options.kill_every) as trial:
        trial.play(options.workflows)
    print(*trial.problems, sep="\n\n")
    for name, count in sorted(trial.tally.items()):
        print(f"{count:8,}  {name}")
    print(f"{len(trial.problems):8,}  problems, in {time.monotonic() - began:.0f} s")
    if trial.problems:
        sys.exit(f"The ledger and the workers' logs are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
