"""A lab with a command line, a dashboard and outages to look at."""

import io
import json
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

from failwell.cli import failwell as command
from failwell.context import AppContext
from failwell.web import wsgi_app
from lab import Lab
from support import wait_for
from support.processes import Process

#: Before 8.2, click has to be asked to keep stderr apart.
_APART = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}


class _Ended(io.BytesIO):
    """Before 8.2, click's runner takes the end of the input for an empty line."""

    def read1(self, *_):
        raise EOFError


#: HTML, rich markup, an emoji code, terminal escapes, a line break and a direction override.
HOSTILE = '"><img src=x onerror=alert(1)>[bold red]x[/nope]:fire:\x1b[2J\x1b]0;t\x07\n\u202e'


class Desk(Lab):
    @property
    def store(self):
        return AppContext.of(self.app).store

    def worker(self, include="apps.front_ends.tasks", **options):
        return super().worker(args=["--include", include], **options)

    def outage(self, runs=3, task="upstream", **kwargs):
        """A case with this many failed runs, their ids in ``runs`` and their cause in ``cause``."""
        case = self.case("Outage")
        case.runs = self.more(case, runs, task, **kwargs)
        case.cause = self.cause_of(case.runs[0])
        return case

    def more(self, case, runs, task="upstream", **kwargs):
        sent = [case.task(task, number=number, **kwargs).delay() for number in range(runs)]
        return [self.ended(result).id for result in sent]

    def end(self, workflow):
        return self.ended(workflow.delay())

    def cause_of(self, run):
        [cause] = self.json("show", run)["causes"]
        return cause

    def causes(self):
        return {cause["id"]: cause for cause in self.json("causes")}

    def wait_until_gone(self, cause):
        wait_for(lambda: cause not in self.causes(), self.patience, f"the end of cause {cause}")

    def type(self, *words, code=0, input=None, terminal=False, app=None):
        """Runs a command in this process, as Celery's own command line would."""
        result = CliRunner(**_APART).invoke(
            command,
            [str(word) for word in words],
            _Ended() if input == "" else input,
            env={"FORCE_COLOR": "1" if terminal else None, "NO_COLOR": None, "TERM": "xterm"},
            catch_exceptions=False,
            obj=SimpleNamespace(app=app or self.app),
        )
        assert result.exit_code == code, result.output
        return result

    def json(self, *words, **options):
        return json.loads(self.type(*words, "--json", **options).stdout)

    def shell_environment(self):
        plain = {k: v for k, v in os.environ.items() if k not in ("FORCE_COLOR", "NO_COLOR")}
        return plain | self.environment()

    def start(self, *words, **environment):
        """Runs the installed ``failwell`` in a process of its own."""
        line = [Path(sys.executable).with_name("failwell"), "-A", "lab.app", *words]
        return Process("failwell", line, env=self.shell_environment() | environment)

    @contextmanager
    def dashboard(self, *options, **environment):
        """Gives the link that ``failwell web`` prints."""
        with self.start("web", "--port", "0", *options, **environment) as server:
            server.wait_until_ready("Ctrl-C")
            yield re.search(r"http://\S+", server.log())[0]

    def client(self, app=None):
        web = wsgi_app(app or self.app, authorize=lambda request: True)
        web.testing = True
        return web.test_client()
