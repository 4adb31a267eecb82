"""examples/django_sync, used as its README says: a real worker, broker and web server."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from support import Worker, wait_for
from support.ports import HOST, free_port
from support.processes import Process, clean_environment

pytestmark = [pytest.mark.worker, pytest.mark.timeout(300)]

ROOT = Path(__file__).resolve().parents[2]
USERS = """
from django.contrib.auth.models import User
User.objects.create_superuser("boss", "boss@example.com", "a password")
User.objects.create_user("clerk", password="a password", is_staff=True, pk=500)
"""


class Project:
    def __init__(self, folder, broker):
        leftovers = shutil.ignore_patterns("db.sqlite3*", "outbox", "cy.json")
        self.folder = shutil.copytree(ROOT / "examples/django_sync", folder, ignore=leftovers)
        self.own = {"BROKER_URL": broker, "DJANGO_SETTINGS_MODULE": "config.settings"}
        self.own |= {"TMPDIR": str(folder), "PYTHONUNBUFFERED": "1"}
        self.options = {"env": clean_environment("CELERY_") | self.own, "cwd": folder}

    def run(self, *args):
        command = [sys.executable, *args]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **self.options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def call(self, task):
        send = f"from accounts import tasks; print(tasks.{task}.delay().id)"
        return self.run("manage.py", "shell", "-c", send).split()[-1]

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.folder / "db.sqlite3", timeout=60)) as database:
            return database.execute(sql, values).fetchall()

    def result(self, task_id):
        sql = "SELECT result FROM django_celery_results_taskresult WHERE task_id = ?"
        return json.loads(wait_for(lambda: self.query(sql, task_id), what="a result")[0][0])

    def statuses(self):
        rows = self.query("SELECT name, status FROM accounts_account")
        return {name: status.partition(":")[0] for name, status in rows}

    def mail(self):
        text = "".join(path.read_text() for path in self.folder.glob("outbox/*"))
        return sorted(re.findall(r"^Subject: (.*)\nFrom: .*\nTo: (\w+)", text, re.MULTILINE))


class Visitor:
    def __init__(self, port):
        self.context = f"http://{HOST}:{port}"
        self.opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())

    def open(self, path, form=None):
        """The path that it ends at, and the page."""
        self.opener.addheaders = [("Origin", self.context)]
        data = None if form is None else urlencode(form).encode()
        with self.opener.open(self.context + path, data, timeout=60) as response:
            return response.url.removeprefix(self.context), response.read().decode()

    def submit(self, path, action=None, **form):
        hidden = r'<input type="hidden" name="([^"]+)" value="([^"]*)"'
        return self.open(action or path, dict(re.findall(hidden, self.open(path)[1])) | form)

    def is_served(self):
        try:
            return self.open("/admin/login/")
        except HTTPError:
            raise
        except URLError:
            return False


@pytest.fixture(scope="module")
def project(redis_server, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("example") / "site", redis_server.fresh())
    project.run("manage.py", "migrate")
    project.run("manage.py", "loaddata", "demo")
    project.run("manage.py", "shell", "-c", USERS)
    project.port = free_port()
    serve = [sys.executable, "manage.py", "runserver", "--noreload", f"{HOST}:{project.port}"]
    with (
        Process("runserver", serve, **project.options),
        Worker("config", env=project.own, cwd=project.folder) as project.worker,
    ):
        wait_for(Visitor(project.port).is_served, what="the web server")
        yield project


@pytest.fixture(scope="module")
def staff(project):
    visitor = Visitor(project.port)
    visitor.submit("/admin/login/", username="boss", password="a password", next="/admin/")
    return visitor


@pytest.mark.expects_log(
    "failed: ValueError: cy has no email",
    r"is lost: \S+ died",
    "stopped: AccessRevoked: the owner of bob",
)
def test_its_own_tests_pass_with_no_server(tmp_path):
    project = Project(tmp_path / "site", f"redis://{HOST}:{free_port()}")
    assert re.search(r"Ran [1-9]\d* tests", project.run("manage.py", "test"))


def test_the_dashboard_is_behind_the_staff_login(project, staff):
    assert Visitor(project.port).open("/failwell/")[0].startswith("/admin/login/")
    assert staff.open("/failwell/")[0] == "/failwell/"


def test_the_permission_to_look_is_granted_in_the_admin(project, staff):
    clerk, user = Visitor(project.port), "/admin/auth/user/500/change/"
    clerk.submit("/admin/login/", username="clerk", password="a password", next="/admin/")
    with pytest.raises(HTTPError, match="403") as refused:
        clerk.open("/failwell/runs")
    with refused.value as page:
        assert b"failwell.view_run" in page.read()
    [choice] = re.findall(r'value="(\d+)">[^<]*Can view the failwell', staff.open(user)[1])
    joined = {"date_joined_0": "2026-01-01", "date_joined_1": "00:00"}
    staff.submit(user, username="clerk", is_active=1, is_staff=1, user_permissions=choice, **joined)
    assert clerk.open("/failwell/runs")[0] == "/failwell/runs"


@pytest.mark.expects_log("stopped: AccessRevoked: the owner of bob")
def test_a_night_ends_three_ways_and_resumes_from_the_dashboard(project, staff):
    runs = project.result(project.call("sync_all"))
    expected = {"ada": "succeeded", "bob": "stopped", "cy": "failed"}
    wait_for(lambda: expected.items() <= project.statuses().items(), what="every sync to end")
    assert ("ada is up to date", "ada") in project.mail()
    assert ("bob is up to date", "bob") not in project.mail()
    assert "has no setting" not in project.worker.log()

    path, page = staff.open(f"/failwell/runs/{runs['cy']}")
    assert "FileNotFoundError" in page
    shutil.copy(project.folder / "feeds/ada.json", project.folder / "feeds/cy.json")
    staff.submit(path, f"{path}/resume")
    wait_for(lambda: project.statuses()["cy"] == "succeeded", what="the resumed sync")
    [(summary,)] = project.query("SELECT summary FROM accounts_account WHERE name = 'cy'")
    assert json.loads(summary) == {"total": 4050, "categories": {"food": 1650, "books": 2400}}


@pytest.mark.expects_log("failed: ValueError: cy has no email", r"items: \d+ succeeded")
def test_one_bad_user_costs_one_digest(project):
    assert project.result(project.call("send_digests")) == 2
    assert [to for subject, to in project.mail() if subject == "Your accounts"] == ["ada", "bob"]
    assert project.query("SELECT count(*) FROM accounts_digest") == [(2,)]


def test_an_account_added_in_the_admin_is_synced_after_the_commit(project, staff):
    shutil.copy(project.folder / "feeds/ada.json", project.folder / "feeds/savings.json")
    staff.submit("/admin/accounts/account/add/", name="savings", owner=101)
    wait_for(lambda: project.statuses().get("savings") == "succeeded", what="the first sync")
