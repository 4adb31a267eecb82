"""The dashboard is closed by default: on its own, in a WSGI site and in Django."""

import re
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from flask import redirect
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from failwell.web import wsgi_app

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def link(desk):
    with desk.dashboard("--allow-host", "Ops.example") as link:
        yield urlsplit(link)


def ask(link, path, method="GET", **headers):
    """Always connects to our own server, whatever the headers say."""
    connection = HTTPConnection("127.0.0.1", link.port, timeout=60)
    connection.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
    with connection.getresponse() as response:
        response.text = response.read().decode()
    connection.close()
    return response


def bearer(link):
    return {"Authorization": f"Bearer {link.query.removeprefix('token=')}"}


def test_it_listens_only_on_loopback(link):
    listening = [one.laddr for one in psutil.net_connections("tcp") if one.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == link.port] == ["127.0.0.1"]


@pytest.mark.parametrize("path", ["/", "/runs", "/metrics", "/static/base.css", "/no-such-page"])
def test_nothing_is_served_without_the_token(link, path):
    for response in (
        ask(link, path),
        ask(link, f"{path}?token="),
        ask(link, f"{path}?token=%C3%A9wrong"),
        ask(link, path, Authorization="Bearer wrong"),
        ask(link, path, Cookie=f"failwell-{link.port}=wrong"),
    ):
        assert (response.status, response.getheader("Set-Cookie")) == (401, None)


def test_the_link_signs_a_browser_in_and_a_bearer_token_a_scraper(link):
    first = ask(link, f"/?{link.query}")
    cookie, *flags = first.getheader("Set-Cookie").split("; ")
    assert {"HttpOnly", "SameSite=Lax"} <= set(flags)
    assert link.query.removeprefix("token=") not in first.text
    assert ask(link, "/runs", Cookie=cookie).status == 200
    assert "failwell_journal_bytes" in ask(link, "/metrics", **bearer(link)).text


def test_the_token_can_be_fixed_and_is_otherwise_new(desk, link):
    with desk.dashboard(FAILWELL_WEB_TOKEN="a-token-of-my-own") as fixed:
        assert fixed.endswith("?token=a-token-of-my-own")
        assert ask(urlsplit(fixed), "/", **bearer(link)).status == 401
    assert len(link.query.removeprefix("token=")) >= 32


def test_a_busy_port_is_one_line(desk, link):
    [line] = desk.type("web", "--port", link.port, code=1).stderr.splitlines()
    assert "Choose another --port" in line


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("ops.EXAMPLE", 200), ("other.example", 400), ("[", 400)],
)
def test_the_host_is_checked(link, host, status):
    assert ask(link, "/", Host=host, **bearer(link)).status == status


def test_actions_are_post_only_and_refuse_other_sites(desk, link):
    outage = desk.outage(1)
    own = f"http://127.0.0.1:{link.port}"
    for path in (f"/runs/{outage.runs[0]}/dismiss", f"/causes/{outage.cause}/dismiss"):
        assert ask(link, path, **bearer(link)).status == 200  # It only asks.
        assert ask(link, path, "POST", Origin=own).status == 401
        for source in (
            {"Sec_Fetch_Site": "cross-site"},
            {"Sec_Fetch_Site": "same-site"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": f"{own}.other.example"},
            {"Origin": "null"},
            {"Referer": f"http://other.example/{own}"},
        ):
            assert ask(link, path, "POST", **source, **bearer(link)).status == 403
    assert outage.cause in desk.causes()
    path = f"/runs/{outage.runs[0]}/dismiss"
    assert ask(link, path, "POST", Origin=own, **bearer(link)).status == 303
    desk.wait_until_gone(outage.cause)


def test_every_answer_has_a_strict_policy(link):
    for response in (ask(link, "/"), ask(link, "/", **bearer(link))):
        policy = response.getheader("Content-Security-Policy")
        assert set(re.findall(r" ([^\s;]+)(?:;|$)", policy)) == {"'none'", "'self'"}
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert response.getheader("Cache-Control") == "no-store"


def test_mounting_needs_a_callback_that_says_true(desk):
    for missing in ({}, {"authorize": None}, {"authorize": True}):
        with pytest.raises(TypeError, match="authorize"):
            wsgi_app(desk.app, **missing)
    for answer in (False, None, redirect("/login")):
        client = wsgi_app(desk.app, authorize=lambda _, answer=answer: answer).test_client()
        assert [client.get(path).status_code for path in ("/", "/metrics")] == [403, 403]


def test_a_mounted_dashboard_keeps_its_links_under_its_path(desk):
    [run] = desk.outage(1).runs
    mounted = wsgi_app(desk.app, authorize=lambda request: request.headers.get("User") == "ann")
    site = Client(DispatcherMiddleware(NotFound(), {"/ops": mounted}))
    assert site.get("/ops/").status_code == 403
    for path in ("/ops/", f"/ops/runs/{run}"):
        page = site.get(path, headers={"User": "ann"}).text
        targets = re.findall(r' (?:href|src|action)="([^#"][^"]*)"', page)
        assert len(targets) > 5
        assert [target for target in targets if not target.startswith("/ops/")] == []


def test_django_wants_one_permission_to_look_and_another_to_act(desk):
    outage = desk.outage(1)
    command = [sys.executable, "-m", "apps.front_ends.in_django", *outage.runs, outage.cause]
    subprocess.run(command, env=desk.shell_environment(), check=True)
    assert outage.cause not in desk.causes()
    assert "  dismiss by ann\n" in desk.type("show", *outage.runs).stdout
    assert "<b>dismiss</b> by ann" in desk.client().get(f"/runs/{outage.runs[0]}").text


def test_without_the_extra_it_says_what_to_install(desk):
    code = "import sys; sys.modules['waitress'] = None; from failwell.cli import main; main()"
    command = [sys.executable, "-c", code, "-A", "lab.app", "web"]
    done = subprocess.run(command, env=desk.shell_environment(), capture_output=True, check=False)
    [line] = done.stderr.decode().splitlines()
    assert "pip install 'failwell[web]'" in line
