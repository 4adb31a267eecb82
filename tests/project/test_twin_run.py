"""The twin run at its smallest: failwell does no harm under faults that plain Celery survives."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))

from chaos.twin.servers import find_libfaketime
from support import wait_for
from support.processes import Process

SERVERS = {"results": ["broker", "results"], "separate": ["broker", "results", "journal"]}

# The fixture is there to skip or fail as other tests do where Redis is not installed.
pytestmark = [pytest.mark.usefixtures("redis_server"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One for each place of the journal. Side by side, since both mostly wait."""
    find_libfaketime()
    output, env = tmp_path_factory.mktemp("twin"), os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-m", "chaos", "--twin", "--smoke", "--output", output, "--journal"]
    with ExitStack() as stack:
        started = {
            journal: stack.enter_context(Process(journal, [*command, journal], cwd=ROOT, env=env))
            for journal in SERVERS
        }
        yield output, started


# A journal that comes back from a snapshot has missed the end of some steps.
@pytest.mark.expects_log(r"The journal at \S+ is (unreachable|slow)", "The journal missed the end")
@pytest.mark.parametrize("journal", SERVERS)
def test_healthy_workflows_come_through_every_fault(runs, journal):
    output, started = runs
    run = started[journal]
    wait_for(lambda: not run.alive(), 540, "the twin run to end")
    assert run.returncode == 0, run.log()

    found = json.loads((output / f"redis-twin-{journal}-smoke-seed1.json").read_text())
    # The rule "missed" holds each fault to the steps that were to be at their gates.
    assert found["violations"]["missed"] == 0
    each = ("pause", "restart", "clock-forward", "clock-back")
    kinds = {f"{what}-{server}" for what in each for server in SERVERS[journal]}
    kinds |= {"slow-results", "freeze", "roll-back", "deploy"}
    if journal == "separate":
        kinds |= {"slow-journal", "silence-journal", "crash-journal"}
    assert set(found["faults"]) == kinds
    assert all(found["counts"].values()), found["counts"]
    assert sum(found["reports"].values()) == found["counts"]["workflows"] > 200
