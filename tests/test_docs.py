"""The docs' examples run as written, and their links lead somewhere.

CONTRIBUTING.md says how each kind of block is read. A page's session runs in a process of its own,
which is this file as a script, so that its app and tasks never meet those of other tests.
"""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from celery import Celery

from support import Worker
from support.processes import clean_environment

ROOT = Path(__file__).resolve().parents[1]
WITH_EXAMPLES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("stops", "errbacks", "reports", "resuming", "loops")),
]
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)

SHOWN_URL = '"redis://localhost"'
RESTART = "<!-- restart the worker -->"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
PROBE = "celery.accumulate"


def blocks(text, kind):
    return [body for found, body in BLOCK.findall(text) if found == kind]


def with_our_server(code, url):
    named = f"broker={SHOWN_URL}, backend={SHOWN_URL}"
    assert code.count("Celery(") == code.count(named) == 1, f"The page's one app needs {named}"
    return code.replace(SHOWN_URL, repr(url))


def play(page, folder, url):
    """Runs a page's examples, and fails if one does not give what the page shows."""
    code = []
    for part in page.split(RESTART):
        code += blocks(part, "python")
        (folder / "tasks.py").write_text(with_our_server("\n\n".join(code), url))
        with Worker("tasks", concurrency=1, cwd=folder) as worker:
            session = subprocess.run(
                [sys.executable, __file__, url],
                input="\n".join(blocks(part, "pycon")),
                cwd=folder,
                env=clean_environment("CELERY_"),
                capture_output=True,
                encoding="utf-8",
                timeout=100,
                check=False,
            )
        assert session.returncode == 0, session.stdout + session.stderr
        log = iter(worker.log().splitlines())
        for line in "".join(blocks(part, "log")).splitlines():
            shown = re.compile(r"\] " + ".*".join(map(re.escape, line.split("..."))) + "$")
            assert any(map(shown.search, log)), f"Not logged: {line}\n{worker.log()}"


@pytest.mark.expects_log(
    r"^Task tasks\.\S+ (item \S+ )?stopped: ",
    r"item \S+ failed: FileNotFoundError",
    r"items: \d+ succeeded",
    r"tasks\.div\S+ failed and no errback ran",
)
@pytest.mark.worker
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_give_what_they_show(page, tmp_path, redis_server):
    play((ROOT / page).read_text(encoding="utf-8"), tmp_path, redis_server.fresh())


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


class AnyId(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return super().check_output(ID.sub("ID", want), ID.sub("ID", got), optionflags)


class Session(doctest.DocTestRunner):
    """Types no faster than a person: the worker is idle before each statement."""

    def __init__(self, url):
        super().__init__(AnyId(), verbose=False, optionflags=doctest.ELLIPSIS)
        self.app = Celery("probe", broker=url, backend=url, set_as_current=False)

    def report_start(self, *_):
        self.wait_until_idle()

    def started(self):
        [stats] = self.app.control.inspect(limit=1, timeout=60).stats().values()
        return {name: count for name, count in stats["total"].items() if name != PROBE}

    def wait_until_idle(self):
        """The worker has one process, so what a task sends runs before the second probe."""
        before, after = None, self.started()
        while before != after:
            for _ in range(2):
                self.app.send_task(PROBE).get(timeout=60)
            before, after = after, self.started()


def run_session(text, url):
    sys.path.insert(0, str(Path.cwd()))
    names = dict(vars(importlib.import_module("tasks")))
    session = Session(url)
    outcome = session.run(doctest.DocTestParser().get_doctest(text, names, "the page", None, 0))
    session.wait_until_idle()
    return outcome.attempted and not outcome.failed


if __name__ == "__main__":
    sys.exit(not run_session(sys.stdin.buffer.read().decode(), sys.argv[1]))
