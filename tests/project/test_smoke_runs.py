"""The benchmarks and the chaos run, at their smallest, from their own command lines."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The fixture is there to skip or fail as other tests do where Redis is not installed.
pytestmark = [pytest.mark.usefixtures("redis_server"), pytest.mark.timeout(400)]


def run(module, *args):
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, args)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        timeout=360,
    )


def test_benchmarks_measure_merge_and_plot(tmp_path):
    pytest.importorskip("matplotlib")
    results, picture = tmp_path / "results.json", tmp_path / "plot.png"
    for names in (["chain", "delay"], ["wide-chord", "bulk-resume", "each"]):
        done = run("benchmarks", *names, "--smoke", "--output", results)
        assert done.returncode == 0, done.stdout
    found = json.loads(results.read_text())
    assert list(found) == ["chain", "delay", "wide-chord", "bulk-resume", "each"]
    assert all(figure["plain"] > 0 < figure["failwell"] for figure in found["chain"]["figures"])
    # Unlike times, and round trips that may overlap, these counts hold on a busy machine.
    sent = [figure for figure in found["delay"]["figures"] if figure["unit"] == "commands"]
    assert [figure["failwell"] for figure in sent] == [figure["plain"] for figure in sent] != []
    done = run("benchmarks.plot", results, picture)
    assert done.returncode == 0, done.stdout
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.expects_log(
    r"is lost: \S+ died",
    r"is lost\. Its process died",
    "finished late",
    r"journal at \S+ is unreachable",
    "the result backend or the broker is away",
    "stopped: not mended yet",
    "could not store the state RETRY",
    "item 4 failed",
    r"items: \d succeeded",
    "cannot be rolled back",
    "failed and no errback ran",
)
def test_chaos_passes_and_fails_without_the_rescuer(tmp_path):
    def chaos(name, *args):
        done = run("chaos", "--smoke", "--output", tmp_path, *args)
        assert (tmp_path / f"{name}.json").exists(), done.stdout
        return done, json.loads((tmp_path / f"{name}.json").read_text())

    # Side by side, since both mostly wait.
    with ThreadPoolExecutor() as pool:
        broken = pool.submit(chaos, "redis-smoke-without-rescuer-seed1", "--without", "rescuer")
        done, found = chaos("redis-smoke-seed1")
    assert done.returncode == 0, done.stdout
    kinds = ("freeze-store", "kill-child", "kill-worker", "long-pause", "mid-pause")
    assert found["faults"] == dict.fromkeys(kinds, 1) | {"step-dies": 3}
    # One for each death and for the long pause.
    assert found["counts"]["steps declared lost"] == 6
    for count in ("of those, struck by a fault", "undos run", "loop items done"):
        assert found["counts"][count] > 0
    assert f"checker {found['checker']}" in done.stdout

    done, found = broken.result()
    assert done.returncode == 1, done.stdout
    assert found["violations"]["unended"] == 1
