"""Waits for the demo's runs, and tells the viewer what became of them."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from celery import Celery
from celery.result import AsyncResult
from rich.console import Console
from rich.text import Text

from failwell import api
from failwell.cli.output import STYLES
from failwell.core.report.run import Run
from failwell.core.states import RUN_STATES, STEP_STATES
from failwell.demo.signals import Signals
from failwell.demo.worker import Worker
from failwell.errors import CannotResume, UnknownRun

T = TypeVar("T")

#: In seconds. Only a run that hangs takes this long, however busy the machine.
PATIENCE = 60


class WrongOutcome(Exception):
    """Something did not end as failwell promises."""


def expect(what: str, found: object, right: object) -> None:
    if found != right:
        raise WrongOutcome(f"{what} should be {right!r}, not {found!r}.")


class Stage:
    def __init__(self, app: Celery, worker: Worker, signals: Signals) -> None:
        self.worker, self._app, self._signals = worker, app, signals
        self._console = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)
        self._scenes = 0
        if reconfigure := getattr(sys.stdout, "reconfigure", None):
            reconfigure(errors="replace")

    def open(self, servers: str) -> None:
        self._console.print(f"Starting a Celery worker with {servers}.")
        self._wait(self.worker.is_ready, "the worker did not start")

    def close(self) -> None:
        self._signals.check()
        self._console.print("\nEvery outcome was checked, and was right.", style="bold green")

    def scene(self, title: str, code: str = "") -> None:
        self._scenes += 1
        self._console.print(f"\n{self._scenes}. {title}", style="bold")
        if code:
            self.say(Text(code, "dim"))

    def say(self, text: str | Text) -> None:
        self._console.print(Text.assemble("   ", text))

    def ended(self, result: AsyncResult) -> Run:
        def look() -> Run | None:
            with suppress(UnknownRun):
                run = api.report(result, app=self._app)
                return None if run.state == "running" else run
            return None

        return self._wait(look, "a run did not end")

    def play(self, result: AsyncResult, show_value: bool = True) -> tuple[Run, object]:
        """Shows the run once it has ended. Returns it, with what ``get()`` gives or raises."""
        run = self.ended(result)
        for line in str(run).splitlines():
            text = Text(line)
            for state in {*RUN_STATES, *STEP_STATES}:
                text.highlight_regex(rf"(?<= ){state}(?=$|:)", STYLES[state])
            self.say(text)
        self._wait(result.ready, "a run ended, but its result did not")
        try:
            outcome = result.get(timeout=PATIENCE)
            told = f"get() returns {outcome!r}"
        except Exception as error:
            outcome, told = error, f"get() raises {type(error).__name__}"
        if show_value:
            self.say(told)
        return run, outcome

    def resume(self, run: Run, why: str, show_value: bool = True) -> tuple[Run, object]:
        self._console.print()
        self.say(Text.assemble(f"{why} ", ("failwell.resume(run.id)", "dim")))
        return self.play(api.resume(run.id, app=self._app), show_value)

    def roll_back(self, run: Run, result: AsyncResult, why: str) -> Run:
        self._console.print()
        self.say(Text.assemble(f"{why} ", ("failwell.roll_back(run.id)", "dim")))
        api.roll_back(run.id, app=self._app)
        return self.play(result, show_value=False)[0]

    def refusal_to_resume(self, run: Run) -> str | None:
        try:
            api.resume(run.id, app=self._app)
        except CannotResume as refusal:
            return str(refusal)
        return None

    def _wait(self, look: Callable[[], T | None], failure: str) -> T:
        deadline = time.monotonic() + PATIENCE
        while True:
            self._signals.check()
            if found := look():
                return found
            if not self.worker.is_alive():
                raise self._gave_up("the worker has exited")
            if time.monotonic() > deadline:
                raise self._gave_up(f"{failure} within {PATIENCE} s")
            time.sleep(0.03)

    def _gave_up(self, why: str) -> WrongOutcome:
        tail = self.worker.log().splitlines()[-20:]
        return WrongOutcome("\n".join([f"{why}. The end of the worker's log:", *tail]))
