"""Jobs are sent as Nautobot's views send them, and judged by Nautobot's own tables."""

import os
import signal
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import nautobot
import pytest
import redis

import failwell
from support import Postgres, Redis, wait_for
from tools.nautobot import rig

pytestmark = [
    pytest.mark.timeout(300, func_only=True),  # The first migration takes minutes.
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning"),
]

SECRET = uuid.uuid4().hex
WAIT = 45


class Site(ExitStack):
    def start(self, folder):
        self.postgres, self.redis = self.enter_context(Postgres()), self.enter_context(Redis())
        rig.point_at(self.postgres, self.redis, folder)
        rig.migrate(self.postgres)
        nautobot.setup()
        from django.db import connections
        from nautobot.core.celery import app
        from nautobot.extras import models
        from nautobot.extras.jobs import get_job
        from nautobot.extras.utils import refresh_job_model_from_job_class
        from nautobot.users.models import User

        self.callback(connections.close_all)
        self.app, self.models, self.workers = app, models, {}
        self.user = User.objects.create(username="ada", is_superuser=True)
        found = get_job("devices.Configure", reload=True)
        self.job, _ = refresh_job_model_from_job_class(models.Job, found, models.JobQueue)
        self.job.enabled = True
        self.job.save()
        self.worker("default")
        self.worker("plain", WITHOUT_FAILWELL="yes")

    def worker(self, queue, **env):
        self.workers[queue] = self.enter_context(rig.start_worker(queue, **env))
        return self.workers[queue]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site() as site:
        site.start(tmp_path_factory.mktemp("nautobot"))
        yield site


class Case:
    """One job."""

    def __init__(self, site, how, queue="default", **options):
        self.site, self.queue, name = site, queue, uuid.uuid4().hex
        self.files = Path(os.environ["NAUTOBOT_ROOT"]) / name
        site.models.JobQueue.objects.get_or_create(name=queue, queue_type="celery")
        kwargs = {"case": name, "how": how, "community": SECRET}
        self.row = site.models.JobResult.enqueue_job(
            site.job, site.user, task_queue=queue, job_kwargs=kwargs, **options
        )
        self.id = str(self.row.id)

    def pids(self):
        path = self.files.with_suffix(".pids")
        return list(map(int, path.read_text().split())) if path.exists() else []

    def started(self):
        return wait_for(self.pids, WAIT, "the job to start")[-1]

    def kill_process(self):
        os.kill(self.started(), signal.SIGKILL)

    def cancel(self):
        from nautobot.extras.jobs_cancel import CeleryStrategy

        self.row.refresh_from_db()
        assert CeleryStrategy().cancel(self.row, self.site.user)["canceled"]

    def resume(self, **options):
        self.files.with_suffix(".mended").touch()
        failwell.resume(self.id, app=self.site.app, **options)

    def report(self):
        def ended():
            with suppress(failwell.UnknownRun):
                run = failwell.report(self.id, app=self.site.app)
                return run.state != "running" and run

        return wait_for(ended, WAIT, "the run to end")

    def stored(self):
        """What Nautobot shows of it, once it has ended."""
        row = self.row

        def ended():
            row.refresh_from_db()
            return not row.is_unready_state

        wait_for(ended, WAIT, "the job's row to be final")
        assert (row.user, row.job_model) == (self.site.user, self.site.job)
        assert (row.name, row.task_name) == ("Configure", "devices.Configure")
        assert (row.task_args, row.task_kwargs) == ([], {})
        assert row.date_done
        logs = row.job_log_entries.order_by("created").values_list("log_level", "message")
        error = isinstance(row.result, dict) and row.result.get("exc_type")
        return {
            "status": row.status,
            "result": error or row.result,
            "traceback": bool(row.traceback),
            "logs": [(level, text.replace(self.id, "ID")) for level, text in logs],
            "celery_kwargs": {**row.celery_kwargs, "queue": row.queue == self.queue},
            "worker": row.worker == f"{self.queue}@test",
        }

    def seen(self):
        stored = self.stored()
        return stored["status"], stored["result"], stored["logs"].count(("info", "Connecting"))


@pytest.fixture(autouse=True)
def _no_secret_in_any_table(site):
    yield
    for worker in site.workers.values():
        print(f"The end of {worker.name}'s log:\n{worker.log()[-3000:]}")
    assert SECRET not in rig.dump(site.postgres, "--data-only")


RESULT = {"length": len(SECRET)}


@pytest.mark.parametrize(
    ("how", "status", "result", "state"),
    [
        ("succeed", "SUCCESS", RESULT, "succeeded"),
        ("raise", "FAILURE", "ConnectionError", "failed"),
        ("fail", "FAILURE", {"refused": 1}, "failed"),
        ("killed process", "FAILURE", "WorkerLostError", "failed"),
        ("time limit", "FAILURE", "TimeLimitExceeded", "failed"),
        ("cancelled", "REVOKED", "TaskRevokedError", "cancelled"),
    ],
)
def test_the_tables_are_as_without_failwell(site, how, status, result, state):
    limits = {"soft_time_limit": 8, "time_limit": 9} if how == "time limit" else {}
    cases = [Case(site, how, queue, celery_kwargs=limits) for queue in ("default", "plain")]
    ours, plain = cases
    for case in cases:
        if how == "killed process":
            case.kill_process()
        elif how == "cancelled":
            case.started()
            case.cancel()
    assert ours.report().state == state
    # Once the next job has ended, each worker has written all that it will of this one.
    for case in [Case(site, "succeed", queue) for queue in ("default", "plain")]:
        case.stored()
    assert ours.stored() == plain.stored()
    assert ours.seen() == (status, result, 1)


@pytest.mark.parametrize("how", ["raise", "fail", "stop"])
def test_a_resume_runs_the_job_again_in_its_own_row(site, how):
    case = Case(site, how)
    assert case.report().state == ("stopped" if how == "stop" else "failed")
    assert case.stored()["status"] == ("REVOKED" if how == "stop" else "FAILURE")
    case.resume()
    assert case.report().state == "succeeded"
    assert (case.seen(), len(case.pids())) == (("SUCCESS", RESULT, 2), 2)
    assert not case.row.traceback


def test_a_killed_process_is_resumed_only_on_request(site):
    case = Case(site, "hang")
    case.kill_process()
    assert case.report().cause.state == "lost"
    before = case.stored()
    with pytest.raises(failwell.CannotResume, match="rerun_lost"):
        case.resume()
    assert case.stored() == before
    case.resume(done={case.id: "by hand"})
    assert case.report().state == "succeeded"
    assert (case.seen(), len(case.pids())) == (("SUCCESS", "by hand", 1), 1)


def test_a_killed_worker_fails_its_job_and_a_resume_runs_it(site):
    doomed, case = site.worker("doomed"), Case(site, "hang", "doomed")
    case.started()
    doomed.kill()
    assert case.report().cause.state == "lost"
    assert case.seen() == ("FAILURE", "WorkerLostError", 1)
    lost = case.stored()
    assert lost["worker"]
    with site.worker("doomed"):
        case.resume(rerun_lost=True)
        assert case.report().state == "succeeded"
    assert (case.seen(), len(case.pids())) == (("SUCCESS", RESULT, 2), 2)
    assert case.stored()["celery_kwargs"] == lost["celery_kwargs"]


def test_a_dead_workers_job_that_a_user_cancelled_stays_cancelled(site):
    from nautobot.extras.jobs_cancel import CeleryStrategy

    doomed, case = site.worker("doomed"), Case(site, "hang", "doomed")
    case.started()
    doomed.kill()
    case.row.refresh_from_db()
    # What a cancel does when no worker answers, and so none would hear a revoke.
    assert CeleryStrategy().perform_abandon(case.row, site.user)
    before = case.stored()
    assert case.report().cause.state == "lost"
    assert (case.stored(), before["status"]) == (before, "REVOKED")


def test_a_job_that_waits_is_cancelled_in_its_own_row(site):
    case = Case(site, "succeed", celery_kwargs={"countdown": 3600})

    def known():
        with suppress(failwell.UnknownRun):
            return failwell.report(case.id, app=site.app)

    wait_for(known, WAIT, "a worker to have it")
    assert failwell.cancel(case.id, app=site.app)
    assert (case.report().state, case.seen()) == ("cancelled", ("REVOKED", "Cancelled", 0))


@pytest.mark.parametrize(
    ("how", "status"),
    [("succeed", "SUCCESS"), ("raise", "FAILURE"), ("fail", "FAILURE"), ("stop", "REVOKED")],
)
def test_a_job_runs_in_the_callers_process(site, how, status):
    case = Case(site, how, synchronous=True)
    assert (case.row.status, case.row.user, case.pids()) == (status, site.user, [os.getpid()])


def test_the_command_line_and_the_journal_show_no_secret(site):
    case = Case(site, "raise")
    case.report()
    shown = rig.run(rig.SERVER, "celery", "failwell", "show", case.id)
    assert "the switch is down" in shown
    assert SECRET not in shown
    with redis.Redis.from_url(site.redis.url) as server:
        server.config_set("rdbcompression", "no")
        journal = b"".join(server.dump(key) or b"" for key in server.scan_iter("failwell:*"))
    assert b"the switch is down" in journal
    assert SECRET.encode() not in journal
