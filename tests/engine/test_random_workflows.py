"""Random canvases with random faults, on a real worker.

FAILWELL_WORKFLOWS=3000 tries thousands, and FAILWELL_SEED others.
"""

import itertools
import os
import random

import pytest

from lab import Lab, shapes
from lab.shapes import Chain, Chord, Group, Replace

COUNT = int(os.environ.get("FAILWELL_WORKFLOWS", "48"))
SEED = int(os.environ.get("FAILWELL_SEED", "1"))
BATCH = 120

#: What a step does, and its state in the report.
FAULTS = {
    "exception": "failed",
    "retries": "failed",
    "exit": "failed",
    "reject": "failed",
    "stop": "stopped",
    "ignore": "stopped",
}

pytestmark = [pytest.mark.worker, pytest.mark.timeout(120 + 2 * COUNT)]


def random_shape(rng, depth, names, joined=False):
    """With ``joined`` it ends in one step. Plain Celery miscounts some chords that do not."""
    if depth == 0 or rng.random() < 0.25:
        return next(names)

    def several(joined):
        return [random_shape(rng, depth - 1, names, joined) for _ in range(rng.randint(2, 3))]

    kind = rng.choice(["chain", "chord", "replace"] + ([] if joined else ["group"]))
    if kind == "group":
        return Group(*several(joined=True))
    if kind == "chord":
        return Chord(tuple(several(joined=True)), random_shape(rng, depth - 1, names, joined))
    if kind == "replace":
        return Replace(next(names), Chain(next(names), random_shape(rng, depth - 1, names, True)))
    return Chain(*several(joined=False)[1:], random_shape(rng, depth - 1, names, joined))


class Trial:
    def __init__(self, lab, number):
        rng = random.Random(f"{SEED} {number}")
        self.lab, self.number = lab, number
        self.shape = random_shape(rng, rng.randint(2, 4), (f"s{n}" for n in itertools.count()))
        self.names = shapes.names(self.shape)
        bad = rng.sample(self.names, min(len(self.names), rng.randint(1, 3)))
        self.faults = {name: rng.choice(list(FAULTS)) for name in bad}
        self.case, self.healthy_case = lab.case("faulty"), lab.case("healthy")
        self.healthy = shapes.build(self.healthy_case, self.shape, self.healthy_case.step).delay()
        faulty = shapes.build(
            self.case, self.shape, lambda n: self.case.step(n, self.faults.get(n))
        )
        self.result = faulty.delay()

    def check_ending(self):
        case, ids = self.case, shapes.ids(self.shape)
        run = self.lab.ended(self.result)
        reached, _ = shapes.started(self.shape, self.faults)
        assert set(case.names("start")) == set(reached)
        assert case.names("done") == sorted(set(reached) - set(self.faults))
        reported = case.states(run)
        expected = {name: FAULTS.get(self.faults.get(name), "succeeded") for name in reached}
        assert {name: reported.get(ids[name]) for name in reached} == expected, run
        assert {reported[id] for id in reported.keys() - {ids[name] for name in reached}} <= {
            "skipped"
        }
        assert run.state == ("failed" if "failed" in expected.values() else "stopped")
        for name in shapes.finals(self.shape):
            # Ignore leaves a step's own result alone, as Celery documents.
            left_alone = name in reached and self.faults.get(name) == "ignore"
            assert case.result(ids[name]).ready() != left_alone

    def resume(self):
        self.case.mend()
        self.resumed = self.lab.resume(self.result)

    def check_resumed(self):
        run = self.lab.ended(self.result)
        assert (run.state, run.counts) == ("succeeded", {"succeeded": len(self.names)}), run
        assert self.lab.ended(self.healthy).state == "succeeded"
        ids = shapes.ids(self.shape)
        values = [self.healthy_case.result(ids[name]).result for name in shapes.finals(self.shape)]
        assert self.resumed.get(timeout=30) == (values if len(values) > 1 else values[0])
        assert self.case.names("done") == sorted(self.names)


@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.parametrize(("setup", "share"), [("redis", 1), ("sqlite", 0.125)])
def test_every_workflow_ends_tells_the_truth_and_resumes(servers, setup, share):
    count = int(COUNT * share)
    with Lab(*servers(setup)) as lab:
        lab.worker()
        for start in range(0, count, BATCH):
            trials = [Trial(lab, number) for number in range(start, min(start + BATCH, count))]
            for stage in (Trial.check_ending, Trial.resume, Trial.check_resumed):
                for trial in trials:
                    try:
                        stage(trial)
                    except Exception as error:
                        about = (
                            f"seed {SEED}, workflow {trial.number}: {trial.shape} {trial.faults}"
                        )
                        raise AssertionError(about) from error
