"""Reads a chord's members in pages, where Celery's poll sends a query for each."""

from typing import Any

from celery import states
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

PAGE = 256


class ReadAhead:
    """For one poll. It gives only successes, which Celery keeps too, and each of them once."""

    def __init__(self, join: tuple[str, Any]) -> None:
        self.join = join
        # As ``AsyncResult.as_tuple`` has them. Anything else is left to Celery.
        self._ids: list[str] = []
        for member in join[1] if isinstance(join[1], list | tuple) else ():
            match member:
                case [[str(step_id), _], None]:
                    self._ids.append(step_id)
        self._places = {step_id: place for place, step_id in enumerate(self._ids)}
        self._rows: dict[str, Any] = {}
        self._unread = 2

    def row(self, session: Session, model: Any, step_id: str) -> Any:
        """A poll stops at the first member that is not ready, so pages grow as it gets on."""
        if (place := self._places.get(step_id, 0)) >= self._unread:
            self._unread = place + min(place, PAGE)
            page = model.task_id.in_(self._ids[place : self._unread])
            try:
                rows = session.query(model).filter(page, model.status == states.SUCCESS).all()
            except SQLAlchemyError:
                self._unread = len(self._ids)
                session.rollback()
                return None
            for row in rows:
                session.expunge(row)  # Or a rollback would empty it.
            self._rows = {row.task_id: row for row in rows}
        return self._rows.pop(step_id, None)
