"""Runs workflows while workers and servers fail, and checks what the tasks recorded.

Exits with 1 if failwell broke a promise outside its stated limits. With --twin the workflows are
healthy, plain Celery survives the faults, and there are no limits.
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
from chaos.twin import cluster as twin
from chaos.twin.driver import drive
from chaos.twin.summary import Summary as TwinSummary
from support import forget_celery_environment

SETUPS = ("redis", "rabbitmq")


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--setup", choices=SETUPS, help="Redis alone, or RabbitMQ with PostgreSQL; default both")
    add("--workflows", type=int, help="default 10,000, or 5,000 with --twin")
    add("--seed", type=int, default=1)
    add("--twin", action="store_true", help="healthy workflows, faults that plain Celery survives")
    add("--journal", choices=twin.JOURNALS, help="for --twin; default separate on an even seed")
    add("--shared", action="store_true", help="the results share the journal's faulty connection")
    add("--smoke", action="store_true", help="a short run on Redis, as in the tests")
    add("--output", type=Path, default=ROOT / "build" / "chaos", help="where logs and counts go")
    add("--recheck", type=Path, metavar="FOLDER", help="only check the diary of an earlier run")
    variant = parser.add_mutually_exclusive_group().add_argument
    variant("--plain", action="store_true", help="plain Celery; only --twin holds it to the rules")
    variant("--without", choices=GUARDS, help="take a guard out, so that the check must fail")
    asked = parser.parse_args(argv)
    if asked.workflows is not None and asked.workflows < 1:
        parser.error("--workflows must be at least 1")
    if asked.twin and (asked.shared or asked.without):
        parser.error("--shared and --without do not go with --twin; see --journal")
    if asked.journal and not asked.twin:
        parser.error("--journal needs --twin; see --shared")
    return asked


def flows_of(options):
    flows = generate(options.seed, options.workflows)
    return flows + smoke.targets(len(flows)) if options.smoke else flows


class Output:
    """A run's progress lines, its folder and its file of counts."""

    def __init__(self, parent, variant, options):
        self.name = "-".join([options.setup, *variant, f"seed{options.seed}"])
        self.options, self.started = options, time.monotonic()
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{self.name}-", dir=parent)).resolve()
        (self.folder / "options.json").write_text(json.dumps(asdict(options)))

    def say(self, text):
        print(f"[{self.name} {time.monotonic() - self.started:4.0f} s] {text}", flush=True)

    def close(self, summary, keep):
        about = asdict(self.options) | {"seconds": round(time.monotonic() - self.started)}
        counts = json.dumps(about | summary.as_dict(), indent=2)
        self.folder.with_name(f"{self.name}.json").write_text(counts + "\n")
        if keep:
            self.say(f"The diary, the workers' logs and stories.txt are in {self.folder}")
        else:
            shutil.rmtree(self.folder)
        self.say(f"{len(summary.violations):,} violations")


def run(asked, setup):
    """True if the check passed. The logs are kept if there is anything to look into."""
    workflows = asked.workflows or (100 if asked.smoke else 10_000)
    flags = (asked.plain, asked.without, asked.shared, asked.smoke)
    options = Options(setup, workflows, asked.seed, *flags)
    variant = ["plain"] * options.plain + ["shared"] * options.shared + ["smoke"] * options.smoke
    variant += [f"without-{options.without}"] if options.without else []
    output = Output(asked.output, variant, options)
    with Cluster(options, output.folder) as cluster:
        cluster.start()
        driver = (smoke.Smoke if options.smoke else Driver)(cluster, flows_of(options), output.say)
        driver.run()
        summary = judge(output.folder)
        flows = {one.where.flow.number: one.where.flow for one, _ in summary.found}
        for number, flow in flows.items():
            if record := driver.journal_of(flow):
                (output.folder / f"journal-{number}.txt").write_text(pformat(record, width=200))
    output.close(summary, keep=summary.found and not options.plain)
    return options.plain or not summary.violations


def run_twin(asked, setup):
    workflows = asked.workflows or (200 if asked.smoke else 5_000)
    journal = asked.journal or ("results" if asked.seed % 2 else "separate")
    options = twin.Options(setup, journal, workflows, asked.seed, asked.plain, asked.smoke)
    variant = ["twin", journal] + ["plain"] * options.plain + ["smoke"] * options.smoke
    output = Output(asked.output, variant, options)
    with twin.Cluster(options, output.folder) as cluster:
        cluster.start()
        drive(cluster, output.say)
    summary = judge(output.folder)
    output.close(summary, keep=summary.violations)
    return not summary.violations


def judge(folder):
    saved, entries = json.loads((folder / "options.json").read_text()), Diary(folder).read()
    if "journal" in saved:  # Only a twin run has that option.
        summary = TwinSummary(entries)
        stories = shown = summary.stories()
    else:
        options = Options(**saved)
        summary = Summary(History(flows_of(options), entries, options))
        shown = [] if options.plain else summary.stories()
        stories = summary.stories() + summary.stories(limited=True)
    (folder / "stories.txt").write_text("\n\n".join(stories))
    print(*shown[:SHOWN], summary.table(), sep="\n\n")
    return summary


def main(argv=None):
    asked = parse(argv)
    if asked.recheck:
        return 1 if judge(asked.recheck).violations else 0
    forget_celery_environment()
    setups = [asked.setup] if asked.setup else SETUPS[:1] if asked.smoke else SETUPS
    passed = [(run_twin if asked.twin else run)(asked, setup) for setup in setups]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
