"""The entry points, mistakes and ``doctor``."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from apps.front_ends import Desk
from support import Redis


@pytest.fixture
def desk(servers):
    with Desk(*servers("redis")) as desk:
        yield desk


def run(desk, line, **options):
    program, *words = line.split()
    command = [Path(sys.executable).with_name(program), *words]
    env = desk.shell_environment()
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False, **options)


def findings(desk, code=0, timeout="50ms", **options):
    found = desk.json("doctor", "--timeout", timeout, code=code, **options)
    assert all(finding["fix"] for finding in found if finding["level"] != "ok")
    return "\n".join("{level} {subject}: {message} {fix}".format(**one) for one in found)


def test_the_entry_point_is_light():
    code = "import sys, failwell.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in loaded if name.startswith("failwell")} == {"failwell", "failwell.cli"}
    assert not {"rich", "flask", "sqlalchemy", "redis"} & set(loaded)


@pytest.mark.worker
def test_both_entry_points_advise_in_their_own_words(desk):
    desk.worker()
    outage = desk.outage(1)
    for start in ("celery -A lab.app failwell", "failwell -A lab.app"):
        done = run(desk, f"{start} causes")
        assert (done.returncode, done.stdout.split("\t")[:2]) == (0, [outage.cause, "1"])
        assert f"{start} resume --cause {outage.cause}" in done.stderr


def test_what_an_app_prints_stays_out_of_the_json(desk):
    (desk.folder / "chatty.py").write_text("from lab.app import app\nprint('hello')\n")
    done = run(desk, f"failwell --workdir {desk.folder} runs --json -A chatty")
    assert (json.loads(done.stdout), done.stderr) == ([], "hello\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("failwell causes", "failwell -A proj causes"),
        ("celery failwell causes", "celery -A proj failwell causes"),
        ("failwell -A no_such_app causes", "No module named 'no_such_app'"),
        ("failwell -A os:getcwd causes", "is not a Celery app"),
    ],
)
def test_a_missing_app_is_one_line(desk, line, message):
    done = run(desk, line)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["show", "nope\x1b[2J"], 3, "has no run with the id nope"),
        (["show", " "], 3, "The id is empty"),
        (["resume", "--cause", "abc"], 3, "No open cause"),
        (["dismiss", "--cause", "", "--yes"], 3, "No open cause"),
        (["runs", "--cause", "abc"], 3, "No open cause"),
        (["runs", "--state", "broken"], 2, "Use one of: running"),
        (["runs", "--since", "yesterday"], 2, "such as 30m, 12h or 7d"),
        (["runs", "--limit", "-1"], 2, "or 'all'"),
        (["resume"], 2, "--cause ID"),
        (["resume", "x", "--cause", "y"], 2, "--cause ID"),
        *((["resume", "x", "--rate", r], 2, "20/s") for r in ("0", "nan", "5/0s", "5/moon")),
        (["resume", "x", "--done", "step"], 2, "STEP=VALUE"),
        (["resume", "x", "--done", "step={'a': 1}"], 2, "not valid JSON"),
        (["resume", "x", "y", "--done", "step=1"], 2, "one run"),
        (["web", "--port", "0", "--token", "short"], 1, "at least 16"),
    ],
)
def test_a_mistake_is_one_line_with_the_fix(desk, words, code, message):
    [line] = desk.type(*words, code=code).stderr.splitlines()
    assert message in line
    assert line.isprintable()


def test_an_empty_journal_says_so(desk):
    for command, message in (("causes", "No open causes"), ("runs", "No runs")):
        assert desk.json(command) == []
        listing = desk.type(command)
        assert (listing.stdout, message in listing.stderr) == ("", True)


def test_an_unreachable_server_is_one_line_without_its_password():
    with Redis(password="hunter2") as server, Desk(server.url, server.url) as desk:
        server.stop()
        for words in (["causes"], ["runs"], ["show", "x"], ["dismiss", "x"]):
            [line] = desk.type(*words, code=4).stderr.splitlines()
            assert f"redis://127.0.0.1:{server.port}/0 is unreachable" in line
            assert "hunter2" not in line
        found = findings(desk, code=1)
        assert "problem journal" in found
        assert "problem broker" in found
        assert "hunter2" not in found


def test_no_journal_and_a_bad_setting_name_their_fixes(desk):
    off, bad = desk.new_app(failwell_backend="none"), desk.new_app(failwell_lease="soon")
    assert "Set failwell_backend" in desk.type("causes", app=off, code=4).stderr
    assert "Set failwell_backend" in desk.type("web", "--port", 0, app=off, code=4).stderr
    assert "Set failwell_backend" in findings(desk, app=off, code=1)
    assert "failwell_lease is 'soon'" in desk.type("causes", app=bad, code=2).stderr
    assert "failwell_lease is 'soon'" in findings(desk, app=bad, code=1)


@pytest.mark.worker
def test_doctor_tells_workers_with_failwell_from_those_without(desk):
    assert "No worker with failwell" in findings(desk)
    desk.type("doctor", "--strict", "--timeout", "50ms", code=1)
    desk.worker(name="with@test")
    desk.outage(2)
    healthy = desk.type("doctor", "--strict", "--timeout", "50ms").stdout
    assert "holds 2 runs" in healthy
    assert "with@test" in healthy
    assert "near its budget" in findings(desk, app=desk.new_app(failwell_max_bytes=100))
    assert "oldest are dropped" in findings(desk, app=desk.new_app(failwell_keep_unsuccessful=2))

    desk.worker(name="without@test", install=False)
    [problem] = [x for x in findings(desk, 1, "2s").splitlines() if x.startswith("problem")]
    assert ": without@test." in problem


def test_doctor_finds_an_evicting_redis():
    options = ["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"]
    with Redis(options) as server, Desk(server.url, server.url) as desk:
        report = desk.type("doctor", "--timeout", "50ms", code=1).stdout
    assert "allkeys-lru" in report
    assert "Fix: Set maxmemory-policy to noeviction" in report


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"install": False}, 1, "failwell.install(app)"),
        ({"name": None}, 0, "has no name"),
        ({"failwell_leese": 5}, 0, "Rename it to failwell_lease"),
        ({"failwell_lease": 1}, 0, "declared lost"),
        ({"failwell_keep_unsuccessful_for": 0}, 0, "no run can be resumed"),
        ({"task_always_eager": True}, 0, "task_always_eager"),
        ({"result_backend": None}, 0, "no result backend"),
        ({"accept_content": ["json", "pickle"]}, 0, "allows pickle"),
    ],
)
def test_doctor_finds_a_setting_that_weakens_a_guarantee(desk, settings, code, message):
    # Without the ping, which takes a second on Redis.
    desk.settings["worker_enable_remote_control"] = False
    usual = findings(desk, app=desk.new_app())
    assert "Remote control is off" in usual
    assert message not in usual
    assert message in findings(desk, code, app=desk.new_app(**settings))
