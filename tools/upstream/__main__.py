"""Fail if a test of Celery's canvas suite passes without failwell but not with it."""

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

from support import MissingServer
from tools.upstream.suite import LOGS, ROOT, Outcomes, Suite, tally

_PAGE = "docs/contributing/upstream.md"
# A table row with a test's name in backticks, and a reason that is not blank.
_ROW = re.compile(r"^\| *`(test_[^`]+)` *\| *[^|\s]", re.MULTILINE)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="make upstream",
        description=__doc__,
        epilog="Other arguments go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--plain", action="store_true", help="only run without failwell")
    parser.add_argument("--processes", type=int, default=3, metavar="N", help="default: 3")
    options, pytest_args = parser.parse_known_args()
    if options.processes < 1:
        parser.error("--processes must be at least 1")

    shutil.rmtree(LOGS, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="failwell-upstream-") as folder:
        suite = Suite(Path(folder), pytest_args, options.processes)
        suite.fetch()
        tests = suite.collect()
        print(f"pytest's output will be in {LOGS.relative_to(ROOT)}/")
        first = _run(suite, tests, with_failwell=not options.plain)
        failures = [test for test in tests if first[test] in ("failed", "not run")]
        if options.plain:
            _show("Did not pass", failures)
            return 1 if failures else 0
        plain = _run(suite, failures, with_failwell=False) if failures else {}
    return _judge(first, plain)


def _run(suite: Suite, tests: list[str], *, with_failwell: bool) -> Outcomes:
    how = "with" if with_failwell else "without"
    print(f"Running {len(tests)} of Celery's tests {how} failwell", flush=True)
    outcomes = suite.run(tests, with_failwell=with_failwell)
    print(f"  {tally(outcomes)}")
    return outcomes


def _judge(with_failwell: Outcomes, plain: Outcomes) -> int:
    """`plain` holds only the tests that did not pass with failwell."""
    listed = set(_ROW.findall((ROOT / _PAGE).read_text()))

    def is_listed(test: str) -> bool:
        return test in listed or test.partition("[")[0] in listed

    # A test that never finished proves nothing either way, so no listing excuses it.
    unfinished = [test for test in plain if "not run" in (with_failwell[test], plain[test])]
    compared = [test for test in plain if test not in unfinished]
    differ = [test for test in compared if plain[test] == "passed"]
    broken = [test for test in differ if not is_listed(test)]
    passed = [test for test, outcome in with_failwell.items() if outcome == "passed"]

    _show("Not passing without failwell either", [t for t in compared if t not in differ])
    _show(f"Failing as {_PAGE} explains", [test for test in differ if is_listed(test)])
    _show(f"Listed in {_PAGE}, but passing", [test for test in passed if is_listed(test)])
    _show("NOT RUN, because pytest ended early", unfinished)
    _show("BROKEN: passing without failwell, failing with it", broken)
    if broken or unfinished:
        return 1
    print("\nNo unexplained difference.")
    return 0


def _show(heading: str, tests: list[str]) -> None:
    if tests:
        print(f"\n{heading}:", *tests, sep="\n  ")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MissingServer as missing:
        sys.exit(str(missing))
    except KeyboardInterrupt:
        sys.exit(130)
