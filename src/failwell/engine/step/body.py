"""What a task's own code has done, as far as Celery would not tell."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery.app.task import Context

_NOTHING = object()


class Body:
    def __init__(self) -> None:
        self.request: Context = None
        self.value: object = _NOTHING
        #: What it raised, before Celery made that picklable.
        self.error: BaseException | None = None
        #: The ``Retry`` or ``Ignore`` that must end it, since it has retried or replaced itself.
        self.due: Exception | None = None
        #: The last step of its replacement takes its id.
        self.replaced = False
        #: Why its chord, whose members all succeeded, could not send the body.
        self.join_error: BaseException | None = None
        #: While it may send a retry: the exception to blame, until RETRY is stored with it.
        self.retry_causes: list[BaseException | None] = []
        self.stored_retry = False

    @property
    def has_value(self) -> bool:
        return self.value is not _NOTHING

    def begin(self, request: Context) -> None:
        self.request = request

    def returned(self, value: object = _NOTHING) -> None:
        self.value = value

    def raised(self, error: BaseException | None) -> None:
        self.error = error

    def must_end_with(self, signal: Exception, replaced: bool = False) -> None:
        self.due, self.replaced = signal, replaced

    def note_replaced(self) -> None:
        self.replaced = True

    def could_not_join(self, error: BaseException | None) -> None:
        """The chords around one that could not send its body fail next, in the same attempt."""
        self.join_error = self.join_error or error

    @contextmanager
    def retrying(self, cause: BaseException | None) -> Iterator[None]:
        self.retry_causes = [cause]
        try:
            yield
        finally:
            self.retry_causes = []

    def take_retry_cause(self) -> BaseException | None:
        self.stored_retry = True
        return self.retry_causes.pop()
