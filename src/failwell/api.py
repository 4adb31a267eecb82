"""The public functions that look at a run or act on one."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from celery import Celery, Task, current_app
from celery.canvas import Signature
from celery.result import AsyncResult, GroupResult

from failwell.adapters import compat
from failwell.context import AppContext
from failwell.core.report.run import Run
from failwell.core.search.query import Query
from failwell.engine import cancel as cancelling
from failwell.engine import finding as reporting
from failwell.engine.forget import erasing
from failwell.engine.resume import resuming
from failwell.engine.resume.choice import Options
from failwell.engine.start import starting
from failwell.engine.start.terms import Terms
from failwell.engine.undo import asking
from failwell.engine.undo.deciding import Answers
from failwell.hooks.install import install
from failwell.operate import forgetting
from failwell.operate import search as searching


def _context(app: Celery | None, reference: object) -> AppContext:
    own = getattr(reference, "app", None)
    return AppContext.of(compat.unproxied(app or (own if isinstance(own, Celery) else current_app)))


def start(
    workflow: Signature,
    *,
    key: str | int | UUID | None = None,
    unique_for: str | float | timedelta = "1d",
    deadline: str | float | timedelta | None = None,
    roll_back: bool = False,
    resumable: bool = True,
    app: Celery | None = None,
) -> AsyncResult | GroupResult:
    """Publishes a signature or canvas, and returns its result. The run is in the journal first.

    While a run with this ``key`` is running, and for ``unique_for`` after it has ended, it sends
    nothing and returns that run's result. A run that lasts for longer than ``deadline`` fails with
    ``DeadlineExceeded``. With ``resumable=False``, the journal holds none of the run's arguments.
    With ``roll_back=True``, a run that fails, stops or is cancelled is rolled back by itself.
    """
    if not isinstance(workflow, Signature):
        raise TypeError(
            f"start needs a signature, such as task.s() or a chain, not {type(workflow).__name__}."
        )
    terms = Terms.of(key, unique_for, deadline, resumable, roll_back)
    context = _context(app, workflow)
    install(context.app)
    with compat.as_current(context.app):
        if compat.unproxied(workflow.app) is not context.app:
            raise ValueError("The workflow is of another app than the one given. Leave out app=.")
        return starting.start(context, workflow, terms)


def report(id: object, app: Celery | None = None) -> Run:
    """The whole run that an id belongs to: a run's, a step's or a group's, a result, or a key.

    Raises ``UnknownRun`` until a worker has seen the run, unless ``start`` sent it. It does not
    wait for the run, but gives the journal up to 2 seconds to record a result that is stored.
    """
    return reporting.report(_context(app, id), id)


def runs(
    *,
    search: str | int | UUID | None = None,
    state: str | Iterable[str] | None = None,
    task: str | Task | None = None,
    cause: str | None = None,
    since: str | float | timedelta | datetime | None = None,
    app: Celery | None = None,
) -> Iterator[Run]:
    """The runs that fit all that is given, newest first. They are read as they are asked for.

    ``search`` has whole words, in any case, of a run's key, redacted arguments, stamps and error
    messages; ``order=137`` is that argument. ``since`` is an age or a time.
    """
    context, query = _context(app, task), None if search is None else Query(search)
    wanted = searching.filter_of(context, state or (), task, cause, since)
    return searching.reports(context, wanted, query)


def resume(
    id: object,
    rerun_lost: bool = False,
    rerun_expired: bool = False,
    done: Mapping[Any, object] | None = None,
    *,
    arguments: Mapping[str, Mapping[str, object]] | None = None,
    app: Celery | None = None,
) -> AsyncResult | GroupResult:
    """Runs the steps that did not succeed, and all after them. Returns a fresh result object.

    ``done`` maps step ids to values to use in place of running those steps. ``arguments`` maps
    step ids to new values by parameter name. Raises ``CannotResume`` with the reason if the run
    cannot go on.
    """
    context = _context(app, id)
    install(context.app)
    options = Options(rerun_lost, rerun_expired, done or {}, arguments or {})
    return resuming.resume(context, id, options)


def roll_back(
    id: object,
    *,
    done: Mapping[Any, object] | None = None,
    not_done: Iterable[object] = (),
    app: Celery | None = None,
) -> None:
    """Starts to undo a failed, stopped or cancelled run, last step first. It never goes on again.

    For steps that may have done their work, ``done`` maps ids to results, and ``not_done`` lists
    ids. Raises ``FailwellError`` with the reason, and changes nothing, if it cannot.
    """
    context = _context(app, id)
    install(context.app)
    asking.roll_back(context, id, Answers.of(done, not_done))


def cancel(id: object, terminate: bool = False, *, app: Celery | None = None) -> bool | None:
    """Lets no further step of a run start. True if it did, and False if it had already ended.

    ``None`` is unconfirmed: the id is mistyped, or its run is still in the broker's queue and will
    be cancelled when a worker meets it. Running steps finish, unless ``terminate`` is set.
    """
    context = _context(app, id)
    install(context.app)
    return cancelling.cancel(context, id, terminate)


def forget(id: object, *, app: Celery | None = None) -> None:
    """Erases an ended run from the journal, this host's spool and the result backend, for good.

    Raises ``FailwellError`` if it is running. Its key stays taken for ``unique_for``.
    """
    context = _context(app, id)
    install(context.app)
    forgetting.forget(context, erasing.find(context, id))
