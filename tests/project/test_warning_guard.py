"""The guard against unexpected warnings does fail tests. Its cases run in a pytest of their own."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def complaints(redis_server, tmp_path_factory):
    """What each case failed with, by its name."""
    report = tmp_path_factory.mktemp("guard") / "report.xml"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--junitxml={report}"]
    cases = Path(__file__).parents[1] / "apps/warning_worker/cases.py"
    done = subprocess.run([*command, cases], capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return {
        case.get("name"): "".join(problem.text for problem in case)
        for case in ElementTree.parse(report).iter("testcase")
    }


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("test_first", "WARNING starting"),
        ("test_pool_process", "WARNING from a task"),
        ("test_another_pattern", "ERROR it broke [KeyError: 'rye']"),
        ("test_own_process", "WARNING from the test"),
        ("test_refused_journal", "Connection refused"),
        ("test_new_worker", "WARNING provoked"),
        ("test_last", "WARNING stopping"),
    ],
)
def test_an_unexpected_line_fails_its_test(complaints, case, line):
    assert "failwell logged what no test expected" in complaints[case]
    assert line in complaints[case]


@pytest.mark.parametrize("case", ["test_expected", "test_late", "test_info", "test_slow_journal"])
def test_other_lines_do_not(complaints, case):
    assert complaints[case] == ""
