"""The pytest plugin inside each process of Celery's suite.

It installs failwell on every app, keeps this process's share of the tests, and writes down how
each one ended.
"""

import functools
import json
from pathlib import Path

import pytest
from celery import Celery


def pytest_addoption(parser):
    parser.addoption("--with-failwell", action="store_true", help="install it on every app")
    parser.addoption("--share", type=Path, help="a JSON list of the tests to run")
    parser.addoption("--outcomes", type=Path, help="where to write [test, outcome] JSON lines")


def pytest_configure(config):
    if config.option.with_failwell:
        _install_on_every_app()
    config.pluginmanager.register(_Recorder(config.option.outcomes))


def pytest_collection_modifyitems(config, items):
    if config.option.share:
        share = set(json.loads(config.option.share.read_text()))
        items[:] = [item for item in items if _name(item.nodeid) in share]


def _install_on_every_app():
    import failwell  # Late, so that a plain run works even while failwell is broken.

    plain_init = Celery.__init__

    @functools.wraps(plain_init)
    def init(app, *args, **kwargs):
        plain_init(app, *args, **kwargs)
        failwell.install(app)

    Celery.__init__ = init


def _name(nodeid):
    return nodeid.partition("::")[2]


class _Recorder:
    """Writes as it goes, so that a crash loses nothing. The last line about a test counts."""

    def __init__(self, path):
        self._path = path
        self._seen = set()

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._write(item.nodeid, "not run")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self):
        self._seen.clear()  # Each rerun of a flaky test starts afresh.

    def pytest_runtest_logreport(self, report):
        self._seen.add(report.outcome)  # One report for each phase and each subtest.

    def pytest_runtest_logfinish(self, nodeid):
        if self._seen & {"failed", "rerun"}:
            self._write(nodeid, "failed")
        else:
            self._write(nodeid, "skipped" if "skipped" in self._seen else "passed")

    def _write(self, nodeid, outcome):
        with self._path.open("a") as file:
            print(json.dumps([_name(nodeid), outcome]), file=file)
