"""Some of these must fail, and their order matters. ``test_warning_guard.py`` runs them."""

import logging

import pytest
from celery import Celery

from lab.rig import close
from support import Worker

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module")
def say(redis_server):
    url = redis_server.fresh()
    app = Celery(broker=url, backend=url, set_as_current=False)
    with Worker("apps.warning_worker.app", {"NOISY_URL": url}, concurrency=1) as worker:
        yield lambda text, level=logging.WARNING: app.send_task("say", (text, level)).get(60)
        worker.stop()
    close(app)


def test_first(say):
    pass


def test_pool_process(say):
    say("from a task")


@pytest.mark.expects_log("something else")
def test_another_pattern(say):
    say("it broke", logging.ERROR)


def test_own_process(say):
    logging.getLogger("failwell").warning("from the test")


def test_info(say):
    say("all is well", logging.INFO)


def test_slow_journal(say):
    say("The journal at redis://shop/0 is unreachable (TimeoutError: Timeout reading from shop).")


def test_refused_journal(say):
    say("The journal at redis://shop/0 is unreachable (ConnectionError: Connection refused.).")


@pytest.mark.expects_log("^provoked$")
def test_expected(say):
    say("provoked")


def test_late(say):
    say("provoked")


@pytest.mark.expects_log("^starting$")
def test_new_worker(redis_server):
    url = redis_server.fresh()
    app = Celery(broker=url, backend=url, set_as_current=False)
    with Worker("apps.warning_worker.app", {"NOISY_URL": url}, pool="solo"):
        app.send_task("say", ("provoked", logging.WARNING)).get(60)
    close(app)


def test_last(say):
    pass
