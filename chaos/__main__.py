"""Runs workflows while workers and servers fail, and checks what the tasks recorded.

Exits with 1 if failwell broke a promise outside its stated limits.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from pprint import pformat

from chaos import smoke
from chaos.cluster import ROOT, Cluster, Options
from chaos.diary import Diary
from chaos.driver import Driver
from chaos.flows import generate
from chaos.guards import GUARDS
from chaos.history import History
from chaos.summary import SHOWN, Summary
from support import forget_celery_environment

SETUPS = ("redis", "rabbitmq")


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--setup", choices=SETUPS, help="Redis alone, or RabbitMQ with PostgreSQL; default both")
    add("--workflows", type=int, help="default 10,000")
    add("--seed", type=int, default=1)
    add("--shared", action="store_true", help="the results share the journal's faulty connection")
    add("--smoke", action="store_true", help="a short run on Redis, with a few kinds of fault")
    add("--output", type=Path, default=ROOT / "build" / "chaos", help="where logs and counts go")
    add("--recheck", type=Path, metavar="FOLDER", help="only check the diary of an earlier run")
    variant = parser.add_mutually_exclusive_group().add_argument
    variant("--plain", action="store_true", help="plain Celery; it exits with 0 whatever it finds")
    variant("--without", choices=GUARDS, help="take a guard out, so that the check must fail")
    asked = parser.parse_args(argv)
    if asked.workflows is not None and asked.workflows < 1:
        parser.error("--workflows must be at least 1")
    return asked


def flows_of(options):
    flows = generate(options.seed, options.workflows)
    return flows + smoke.targets(len(flows)) if options.smoke else flows


def run(options, output):
    """True if the check passed. The logs are kept if there is anything to look into."""
    variant = ["plain"] * options.plain + ["shared"] * options.shared + ["smoke"] * options.smoke
    variant += [f"without-{options.without}"] if options.without else []
    name = "-".join([options.setup, *variant, f"seed{options.seed}"])
    output.mkdir(parents=True, exist_ok=True)
    folder, started = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=output)), time.monotonic()
    (folder / "options.json").write_text(json.dumps(asdict(options)))

    def say(text):
        print(f"[{name} {time.monotonic() - started:4.0f} s] {text}", flush=True)

    with Cluster(options, folder.resolve()) as cluster:
        cluster.start()
        driver = (smoke.Smoke if options.smoke else Driver)(cluster, flows_of(options), say)
        driver.run()
        summary = judge(folder)
        flows = {one.where.flow.number: one.where.flow for one, _ in summary.found}
        for number, flow in flows.items():
            if record := driver.journal_of(flow):
                (folder / f"journal-{number}.txt").write_text(pformat(record, width=200))
    about = asdict(options) | {"seconds": round(time.monotonic() - started)} | summary.as_dict()
    (output / f"{name}.json").write_text(json.dumps(about, indent=2) + "\n")
    if summary.found and not options.plain:
        say(f"The diary, the workers' logs and stories.txt are in {folder}")
    else:
        shutil.rmtree(folder)
    say(f"{len(summary.violations):,} violations")
    return options.plain or not summary.violations


def judge(folder):
    options = Options(**json.loads((folder / "options.json").read_text()))
    summary = Summary(History(flows_of(options), Diary(folder).read(), options))
    stories = summary.stories()
    (folder / "stories.txt").write_text("\n\n".join(stories + summary.stories(limited=True)))
    print(*(() if options.plain else stories[:SHOWN]), summary.table(), sep="\n\n")
    return summary


def main(argv=None):
    asked = parse(argv)
    if asked.recheck:
        return 1 if judge(asked.recheck).violations else 0
    forget_celery_environment()
    workflows = asked.workflows or (100 if asked.smoke else 10_000)
    setups = [asked.setup] if asked.setup else SETUPS[:1] if asked.smoke else SETUPS
    variant = (asked.plain, asked.without, asked.shared, asked.smoke)
    passed = [run(Options(one, workflows, asked.seed, *variant), asked.output) for one in setups]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
