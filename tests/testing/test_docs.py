"""The examples in the pages on testing and on Django."""

import re
from pathlib import Path

import pytest

from apps.pytest_project import run_pytest

pytestmark = pytest.mark.worker

ROOT = Path(__file__).resolve().parents[2]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


@pytest.mark.expects_log(r"is lost: \S+ died")
def test_the_examples_on_testing_pass(tmp_path):
    code = "\n\n".join(examples("testing.md"))
    assert f"\n{code.count('def test_')} passed" in run_pytest(tmp_path, code)


def test_the_examples_on_django_are_from_the_tested_project():
    files = (ROOT / "examples/django_sync").rglob("*.py")
    project = unindented("".join(path.read_text() for path in files))
    assert examples("django.md")
    for example in examples("django.md"):
        assert unindented(example) in project, example
