"""``failwell demo``, run as a newcomer would."""

import os
import re
import signal
import sys
import urllib.request
from contextlib import suppress
from http.cookiejar import CookieJar
from uuid import uuid4

import psutil
import pytest
import redis
import sqlalchemy
from celery import Celery
from kombu import Connection

from support import Redis, wait_for
from support.processes import Process, clean_environment

pytestmark = [
    pytest.mark.worker,
    pytest.mark.expects_log(
        "failed: Unavailable: South Bank",
        "stopped: AccessRevoked: the owner withdrew",
        r"items: \d+ succeeded",
    ),
]

ALL_RIGHT = "Every outcome was checked, and was right."


class Demo(Process):
    """Has its own working and temporary folders, and a mark that its descendants inherit."""

    def __init__(self, folder, *args, before="", **variables):
        self.home, self.mark = folder, uuid4().hex
        program = f"{before}\nfrom failwell.cli import main\nmain()"
        env = clean_environment("CELERY_", "FORCE_COLOR") | variables
        env |= {"TMPDIR": str(folder), "DEMO_MARK": self.mark, "COLUMNS": "200"}
        command = [sys.executable, "-c", program, "demo", *args]
        super().__init__("the demo", command, env=env, cwd=folder)

    def processes(self):
        """Those outside its own session, which holds only the demo and the tests' watchdog."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                marked = process.environ().get("DEMO_MARK") == self.mark
                if marked and os.getsid(process.pid) != self.pid:
                    found.append(process)
        return found

    def finish(self):
        """Returns the exit code, having checked that nothing is left."""
        wait_for(lambda: not self.alive(), 100, "the demo to end")
        assert (self.processes(), list(self.home.iterdir())) == ([], []), self.log()
        assert "Traceback" not in self.log()
        return self.returncode


def test_it_tells_the_whole_story_whatever_celery_variables_are_set(tmp_path):
    variables = {"CELERY_BROKER_URL": "memory://", "CELERY_RESULT_BACKEND": "cache+memory://"}
    with Demo(tmp_path, DJANGO_SETTINGS_MODULE="missing.settings", **variables) as demo:
        assert demo.finish() == 0, demo.log()
    states = re.findall(r"^ +run \S+ (\w+)", demo.log(), re.MULTILINE)
    story = ["succeeded", "failed", "stopped", "failed", "succeeded", "partial", "succeeded"]
    assert states == [*story, "failed", "rolled_back"]
    assert "item 213: Unavailable: South Bank does not answer" in demo.log()
    assert ALL_RIGHT in demo.log()


def test_a_wrong_outcome_fails_it(tmp_path):
    never_revoked = "from failwell.demo.world import World\nWorld.revoke = lambda *_: None"
    with Demo(tmp_path, before=never_revoked) as demo:
        assert demo.finish() == 1
    assert "Wrong outcome: the steps should be ['stopped', 'skipped', 'skipped']" in demo.log()
    assert ALL_RIGHT not in demo.log()


@pytest.mark.parametrize(
    ("number", "moment"), [(signal.SIGINT, "Starting"), (signal.SIGTERM, "2. The ledger")]
)
def test_a_signal_leaves_nothing_behind(tmp_path, number, moment):
    with Demo(tmp_path) as demo:
        demo.wait_until_ready(moment)
        assert demo.processes()
        demo.signal(number, group=True)
        demo.signal(number, group=True)
        assert demo.finish() == 128 + number


@pytest.mark.expects_log(r"results.db is unreachable")  # It removes its own journal.
def test_the_worker_tidies_up_after_a_demo_that_was_killed(tmp_path):
    with Demo(tmp_path) as demo:
        demo.wait_until_ready("1. A chain")
        demo.signal(signal.SIGKILL)
        wait_for(lambda: not demo.processes(), what="the worker to end")
        assert demo.finish() == -signal.SIGKILL


def test_on_redis_it_leaves_other_peoples_messages_alone(tmp_path, redis_server):
    url = redis_server.fresh()
    with Celery("neighbour", broker=url, set_as_current=False) as app, redis.from_url(url) as db:
        for _ in range(2):
            app.send_task("fetch", (1,))
        with app.connection_for_read() as connection:
            assert connection.default_channel.basic_get("celery")
            # Long past the visibility timeout, so a worker that saw it would deliver it again.
            db.zadd("unacked_index", dict.fromkeys(db.zrange("unacked_index", 0, -1), 1))
            before = {key: db.dump(key) for key in db.scan_iter()}
            assert {b"celery", b"unacked", b"unacked_index"} <= set(before)
            with Demo(tmp_path, "--broker", url, "--backend", url) as demo:
                wait_for(lambda: db.keys("failwell-demo-*run:*") or not demo.alive())
                assert demo.alive(), demo.log()
                assert demo.finish() == 0, demo.log()
            assert {key: db.dump(key) for key in db.scan_iter()} == before


def test_on_rabbitmq_and_postgres_it_takes_its_queue_and_rows_away(
    tmp_path, rabbitmq_server, postgres_server
):
    broker, database = rabbitmq_server.fresh(), postgres_server.fresh()
    engine = sqlalchemy.create_engine(database, poolclass=sqlalchemy.NullPool)

    def rows(table):
        with engine.connect() as connection:
            return connection.scalars(sqlalchemy.text(f"SELECT * FROM {table}")).all()

    with Demo(tmp_path, "--broker", broker, "--backend", f"db+{database}") as demo:
        demo.wait_until_ready("2. The ledger")
        [name] = set(rows("failwell_runs"))
        with Connection(broker) as connection:
            connection.default_channel.queue_declare(name, passive=True)
        assert demo.finish() == 0, demo.log()
    assert "guest:guest" not in demo.log()
    tables = sqlalchemy.inspect(engine).get_table_names()
    assert "celery_taskmeta" in tables
    # That one row is the format of the tables, which belongs to no namespace.
    assert {table: rows(table) for table in tables if rows(table)} == {"failwell_notes": [""]}
    with Connection(broker) as connection, pytest.raises(connection.channel_errors, match="404"):
        connection.default_channel.queue_declare(name, passive=True)


@pytest.mark.parametrize(("option", "what"), [("--broker", "broker"), ("--backend", "backend")])
def test_a_server_that_is_down_costs_one_line(tmp_path, option, what):
    with Redis(password="open-sesame") as server:
        server.stop()
        with Demo(tmp_path, option, server.url) as demo:
            assert demo.finish() == 2
    [line] = demo.log().splitlines()
    assert f"{what} at redis://***@127.0.0.1:{server.port}/0" in line
    assert "open-sesame" not in line


@pytest.mark.parametrize(
    ("args", "before", "advice"),
    [
        (["--broker", "memory://"], "", "in memory"),
        (["--backend", "results.db"], "", "whole URL"),
        (["--web"], "import sys; sys.modules['flask'] = None", "pip install 'failwell[web]'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tmp_path, args, before, advice):
    with Demo(tmp_path, *args, before=before) as demo:
        assert demo.finish() == 2
    [line] = demo.log().splitlines()
    assert advice in line


def test_resume_works_in_the_dashboard(tmp_path):
    browser = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(CookieJar())
    )

    def visit(path, form=None):
        with browser.open(context + path, form, timeout=30) as response:
            return response.read().decode()

    def runs(state):
        return set(re.findall(r'href="/runs/([\w-]+)"', visit(f"/runs?state={state}")))

    with Demo(tmp_path, "--web") as demo:
        demo.wait_until_ready("Press Ctrl-C")
        [(context, token)] = re.findall(r"(http://127\.0\.0\.1:\d+)(/\?token=\S+)", demo.log())
        assert "South Bank does not answer" in visit(token)
        waiting = runs("failed") | runs("partial") | runs("stopped")
        assert len(waiting) == 10
        for run in waiting:
            visit(f"/runs/{run}/resume", b"")
        wait_for(lambda: waiting <= runs("succeeded"), what="the resumed runs to succeed")
        demo.signal(signal.SIGINT, group=True)
        assert demo.finish() == 0
