"""Takes one of failwell's guards out of a worker, to show that the checker notices."""

from dataclasses import replace

from failwell.engine.step import executor
from failwell.engine.step.attempt import Attempt
from failwell.maintenance import rescuer as rescuing


def _swap(owner, name, make):
    """Fails if the name has gone, where a plain assignment would take nothing out."""
    setattr(owner, name, make(getattr(owner, name)))


def rescuer():
    """Nobody ends the steps of a dead worker."""
    _swap(rescuing, "rescue", lambda _: lambda *args, **kwargs: None)


def fence():
    """A worker that was paused past its lease goes on with its workflows."""
    _swap(Attempt, "commit", lambda _: lambda self, *args, **kwargs: not self.over)
    _swap(Attempt, "_build_claim", lambda real: lambda *a, **k: replace(real(*a, **k), sender=""))


def claim():
    """A message that arrives twice runs twice."""
    _swap(executor, "_claim", lambda real: lambda attempt: (real(attempt)[0], True))


GUARDS = {guard.__name__: guard for guard in (rescuer, fence, claim)}
