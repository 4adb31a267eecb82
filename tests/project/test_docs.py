"""The docs' examples run as written, their links lead somewhere, and their names are the code's.

CONTRIBUTING.md says how each kind of block is read. A page's session runs in a process of its own,
which is this file as a script, so that its app and tasks never meet those of other tests.
"""

import doctest
import importlib
import inspect
import logging
import pkgutil
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest

import failwell
from failwell import cli
from failwell.settings import PARSERS
from support import Worker, wait_for
from support.processes import clean_environment

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
TEXTS = {page: (ROOT / page).read_text(encoding="utf-8") for page in PAGES}
WITH_EXAMPLES = [page for page in PAGES if "```pycon" in TEXTS[page]]
MANUAL = "\n".join(TEXTS[page] for page in PAGES if re.fullmatch(r"README.md|docs/[^/]+", page))

SHOWN_URL = '"redis://localhost"'
RESTART = "<!-- restart the worker -->"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
#: The worker's app. It lags, so that an example that does not wait for it fails every time.
LAGGING = """
import time

from celery.signals import task_prerun
from failwell import points
from tasks import app

task_prerun.connect(lambda **_: time.sleep(0.15), weak=False)
points.arm("before closing", lambda: time.sleep(0.05))
"""


def blocks(text, kind):
    return [body for found, body in BLOCK.findall(text) if found == kind]


def with_our_server(code, url):
    named = f"broker={SHOWN_URL}, backend={SHOWN_URL}"
    assert code.count("Celery(") == code.count(named) == 1, f"The page's one app needs {named}"
    return code.replace(SHOWN_URL, repr(url))


def play(page, folder, url):
    """Runs a page's examples, and fails if one does not give what the page shows."""
    code = []
    (folder / "lagging.py").write_text(LAGGING)
    for part in page.split(RESTART):
        code += blocks(part, "python")
        (folder / "tasks.py").write_text(with_our_server("\n\n".join(code), url))
        with Worker("lagging", concurrency=1, cwd=folder) as worker:
            session = subprocess.run(
                [sys.executable, __file__],
                input="\n".join(blocks(part, "pycon")),
                cwd=folder,
                env=clean_environment("CELERY_") | {"PYTHONPATH": str(ROOT / "tests")},
                capture_output=True,
                encoding="utf-8",
                timeout=100,
                check=False,
            )
            assert session.returncode == 0, session.stdout + session.stderr
            check_log(worker, "".join(blocks(part, "log")).splitlines())


def check_log(worker, lines):
    def missing():
        log = iter(worker.log().splitlines())
        for line in lines:
            shown = re.compile(r"\] " + ".*".join(map(re.escape, line.split("..."))) + "$")
            if not any(map(shown.search, log)):
                return line
        return None

    with suppress(AssertionError):
        wait_for(lambda: not missing(), 30)
    assert not missing(), worker.log()


@pytest.mark.expects_log(
    r"^Task tasks\.\S+ (item \S+ )?stopped: ",
    r"item \S+ failed: FileNotFoundError",
    r"items: \d+ succeeded",
    "has passed its deadline",
    r"tasks\.div\S+ failed and no errback ran",
)
@pytest.mark.worker
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_give_what_they_show(page, tmp_path, redis_server):
    play(TEXTS[page], tmp_path, redis_server.fresh())


def anchors(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.+)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    source = ROOT / page
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", source.read_text(encoding="utf-8")))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = source.parent / path if path else source
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in PAGES if page.startswith("docs") and f"({page})" not in readme] == []


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(one.name, one.kind, one.default) for one in found]


def test_every_function_is_documented_with_its_signature():
    """A signature is a whole line or code span. One with ``...`` in it is only a call."""
    documented = set()
    for name, shown in re.findall(r"(?:^|`)failwell\.([\w.]+)\((.*?)\)(?:`|$)", MANUAL, re.M):
        if "..." not in shown:
            as_shown = eval(f"lambda {shown}: None", {"logging": logging})
            real = pkgutil.resolve_name(f"failwell.{name}")
            assert parameters(as_shown) == parameters(real), name
            documented.add(name)
    functions = {name for name in failwell.__all__ if inspect.isfunction(getattr(failwell, name))}
    assert functions - documented == set()


def test_the_settings_and_options_that_the_manual_names_exist():
    known = {"app", "worker", *PARSERS}  # The first two are pytest's fixtures.
    metrics = (ROOT / "src/failwell/web/metrics.py").read_text(encoding="utf-8")
    named = set(re.findall(r"\bfailwell_(\w+)", MANUAL))
    assert {name for name in named - known if f'"{name}"' not in metrics} == set()

    context = click.Context(cli.main)
    commands = [cli.main.get_command(context, name) for name in cli.main.list_commands(context)]
    options = [one for command in commands for one in command.get_params(context)]
    flags = {flag for one in options for flag in (*one.opts, *one.secondary_opts)}
    pages = TEXTS["docs/command-line.md"] + TEXTS["docs/dashboard.md"]
    assert set(re.findall(r"--[a-z][a-z-]+", pages)) - flags == set()


class AnyId(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return super().check_output(ID.sub("ID", want), ID.sub("ID", got), optionflags)


def run_session(text):
    """With no pause between statements, as when they are pasted."""
    sys.path.insert(0, str(Path.cwd()))
    names = dict(vars(importlib.import_module("tasks")))
    session = doctest.DocTestRunner(AnyId(), verbose=False, optionflags=doctest.ELLIPSIS)
    outcome = session.run(doctest.DocTestParser().get_doctest(text, names, "the page", None, 0))
    return outcome.attempted and not outcome.failed


if __name__ == "__main__":
    sys.exit(not run_session(sys.stdin.buffer.read().decode()))
