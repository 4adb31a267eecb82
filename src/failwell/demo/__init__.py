"""``failwell demo``: a real worker syncs accounts, and things go wrong."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from failwell.demo import scenes, servers
from failwell.demo.job import Job
from failwell.demo.servers import CannotStart, Setup
from failwell.demo.signals import Signals
from failwell.demo.stage import Stage, WrongOutcome
from failwell.demo.worker import Worker
from failwell.demo.world import World
from failwell.errors import FailwellError

__all__ = ["main"]

WRONG, CANNOT_START = 1, 2


def main(
    broker: str | None = None, backend: str | None = None, web: bool = False, port: int = 0
) -> int:
    """Plays the demo, and returns the exit code: 0 only if every outcome was the right one."""
    with Signals() as signals, _without_celery_variables():
        try:
            _play(signals, broker, backend, _dashboard() if web else None, port)
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            return signals.exit_code
        except (CannotStart, FailwellError) as error:
            print(f"Error: {error}", file=sys.stderr)
            return CANNOT_START
        except WrongOutcome as error:
            print(f"Wrong outcome: {error}", file=sys.stderr)
            return WRONG
    return 0


def _play(
    signals: Signals,
    broker: str | None,
    backend: str | None,
    serve: Callable[..., None] | None,
    port: int,
) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="failwell-demo-"))
        # Whatever the journal keeps on this host goes with the folder.
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = folder
        setup = Setup.of(folder, broker, backend)
        app = stack.enter_context(servers.make_app(setup))
        with signals.abrupt():
            servers.check(app, setup)
        stack.callback(servers.clear, app, setup)
        worker = stack.enter_context(Worker(setup))
        world = World(Path(folder))
        stage = Stage(app, worker, signals)
        stage.open(servers.describe(setup))
        job = Job(app, world)
        for scene in scenes.SCENES:
            scene(stage, job, world)
        if serve:
            scenes.leave_work_to_resume(stage, job, world)
        stage.close()
        if serve:
            with signals.abrupt():
                serve(app, host="127.0.0.1", port=port)


def _dashboard() -> Callable[..., None]:
    try:
        from failwell.web import serve
    except ImportError as error:
        raise CannotStart(error) from None
    return serve


@contextmanager
def _without_celery_variables() -> Iterator[None]:
    """Celery lets these outrank an app's settings, which would send the demo to a real broker."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("CELERY_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
