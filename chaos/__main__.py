"""Runs workflows while workers and servers fail, and checks what the tasks recorded.

Exits with 1 if failwell broke a promise outside its stated limits. With --twin the workflows are
healthy, plain Celery survives the faults, and there are no limits.
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from pprint import pformat

from chaos import smoke
from chaos.cluster import ROOT, Cluster
from chaos.diary import Diary
from chaos.driver import Driver
from chaos.flows import generate
from chaos.guards import GUARDS
from chaos.history import History
from chaos.options import SETUPS, Options
from chaos.summary import SHOWN, Summary, checker_hash, commit
from chaos.twin import cluster as twin
from chaos.twin.driver import drive
from chaos.twin.summary import Summary as TwinSummary
from support import forget_celery_environment

TWIN_SETUPS = ("redis", "rabbitmq")


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--setup", choices=SETUPS, help="which servers; by default each setup in turn")
    add("--workflows", type=int, help="default 10,000, or 5,000 with --twin")
    add("--seed", type=int, default=1)
    add("--twin", action="store_true", help="healthy workflows, faults that plain Celery survives")
    add("--journal", choices=twin.JOURNALS, help="for --twin; default separate on an even seed")
    add("--smoke", action="store_true", help="a short run on Redis, as in the tests")
    add("--output", type=Path, default=ROOT / "build" / "chaos", help="where logs and counts go")
    add("--recheck", type=Path, metavar="FOLDER", help="only check the diary of an earlier run")
    add("--plain", action="store_true", help="for --twin: plain Celery, held to the same rules")
    add("--without", choices=GUARDS, help="take a guard out, so that the check must fail")
    asked = parser.parse_args(argv)
    if asked.workflows is not None and asked.workflows < 1:
        parser.error("--workflows must be at least 1")
    if asked.twin and (asked.without or asked.setup not in (None, *TWIN_SETUPS)):
        parser.error("--without and --setup postgres do not go with --twin")
    if (asked.journal or asked.plain) and not asked.twin:
        parser.error("--journal and --plain need --twin")
    return asked


def flows_of(options):
    if not options.smoke:
        return generate(options.seed, options.workflows)
    return generate(options.seed, options.workflows, longest=1) + smoke.targets(options.workflows)


class Output:
    """A run's progress lines, its folder and its file of counts."""

    def __init__(self, parent, variant, options):
        self.name = "-".join([options.setup, *variant, f"seed{options.seed}"])
        self.options, self.started, self.commit = options, time.monotonic(), commit()
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{self.name}-", dir=parent)).resolve()
        (self.folder / "options.json").write_text(json.dumps(asdict(options)))

    def say(self, text):
        print(f"[{self.name} {time.monotonic() - self.started:4.0f} s] {text}", flush=True)

    def close(self, summary, keep):
        about = asdict(self.options) | {"seconds": round(time.monotonic() - self.started)}
        about["commit"] = self.commit
        counts = json.dumps(about | summary.as_dict(), indent=2)
        self.folder.with_name(f"{self.name}.json").write_text(counts + "\n")
        if keep:
            self.say(f"The diary, the workers' logs and stories.txt are in {self.folder}")
        else:
            shutil.rmtree(self.folder)
        self.say(f"{len(summary.violations):,} violations, at commit {self.commit}")


def run(asked, setup):
    """True if the check passed. The logs are kept if there is anything to look into."""
    workflows = asked.workflows or (100 if asked.smoke else 10_000)
    options = Options(setup, workflows, asked.seed, asked.without, asked.smoke)
    variant = ["smoke"] * options.smoke + [f"without-{options.without}"] * bool(options.without)
    output = Output(asked.output, variant, options)
    output.say(f"Commit {output.commit}, checker {checker_hash()}")
    with Cluster(options, output.folder) as cluster:
        cluster.start()
        driver = (smoke.Smoke if options.smoke else Driver)(cluster, flows_of(options), output.say)
        driver.run()
        summary = judge(output.folder)
        for story in {one.where.story for one, _ in summary.found}:
            for sent in story.of("accepted")[:1]:
                record = pformat(driver.operator.journal_of(story.flow, sent["holder"]), width=200)
                (output.folder / f"journal-{story.flow.number}.txt").write_text(record)
    output.close(summary, keep=summary.found or summary.violations)
    return not summary.violations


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
        shown = summary.stories()
        stories = shown + summary.stories(limited=True)
    (folder / "stories.txt").write_text("\n\n".join(stories))
    print(*shown[:SHOWN], summary.table(), sep="\n\n")
    return summary


def main(argv=None):
    asked = parse(argv)
    if asked.recheck:
        return 1 if judge(asked.recheck).violations else 0
    forget_celery_environment()
    every = ["redis"] if asked.smoke else TWIN_SETUPS if asked.twin else SETUPS
    setups = [asked.setup] if asked.setup else every
    passed = [(run_twin if asked.twin else run)(asked, setup) for setup in setups]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
