from pathlib import Path

from celery.backends.database import DatabaseBackend
from sqlalchemy import text

from lab.diary import Diary


class OperationalError(Exception):
    """No driver's, and no outage."""


class JobBackend(DatabaseBackend):
    """Like Nautobot's: each store rewrites a job's row from the request, and it cannot forget.

    The row goes to the diary. A flag there, under the task's id, makes it refuse that id.
    """

    @property
    def diary(self):
        return Diary(Path(self.url.removeprefix("sqlite:///")).parent)

    def _store_result(self, task_id, result, state, traceback=None, request=None, **options):
        if self.diary.is_set(task_id, "refused"):
            raise OperationalError("this job may not be written")
        if self.diary.is_set(task_id, "away"):
            raise ConnectionRefusedError("and it never comes back")
        if self.diary.is_set(task_id, "no-column"):
            with self.ResultSession() as session:
                session.execute(text("SELECT missing FROM celery_taskmeta"))
        properties = request.properties or {}
        row = {
            "state": state,
            "user": properties.get("job_user"),
            "queue": request.delivery_info.get("routing_key"),
            "worker": request.hostname,
            "arguments": None if properties.get("job_is_sensitive") else request.kwargs,
        }
        super()._store_result(task_id, result, state, traceback, request, **options)
        self.diary.write(task_id, "row", **row)

    def _get_task_meta_for(self, task_id):
        if self.diary.is_set(task_id, "unreadable"):
            raise OperationalError("this job may not be read")
        return super()._get_task_meta_for(task_id)

    def _forget(self, task_id):
        raise LookupError("Cannot resolve keyword 'task_id' into field.")
