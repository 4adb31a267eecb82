"""What a worker does with a message that its ``accept_content`` does not let it decode."""

import pytest
from celery import chord, group, signals
from kombu import serialization
from kombu.exceptions import ContentDisallowed

import failwell
from apps.in_memory import build
from failwell.testing import Worker

pytestmark = pytest.mark.worker

UNPICKLED = []


def note_unpickling():
    UNPICKLED.append(True)


class Telltale:
    def __reduce__(self):
        return note_unpickling, ()


@pytest.fixture
def headers():
    seen = []

    def listen(headers, **_):
        seen.append(headers)

    signals.before_task_publish.connect(listen)
    yield seen
    signals.before_task_publish.disconnect(listen)


def test_it_resumes_once_the_format_is_accepted():
    shop = build()
    with Worker(shop.app) as worker:
        header = [shop.add.s(1), shop.add.s(2).set(serializer="pickle")]
        result = (chord(header, shop.echo.s()) | shop.echo.s()).delay()
        worker.drain()
        with pytest.raises(failwell.CannotResume, match="accept_content"):
            failwell.resume(result)
        shop.app.conf.update(accept_content=["json", "pickle"])
        assert failwell.resume(result).get() == [1, 2]


def test_it_is_never_unpickled_in_the_search_for_unsaved_arguments():
    shop = build()
    charge = shop.task(lambda card: None, resumable=False)
    with Worker(shop.app):
        result = (shop.echo.s(Telltale()).set(serializer="pickle") | charge.si("4111")).delay()
        with pytest.raises(ContentDisallowed):
            result.get()
        assert UNPICKLED == []
        shop.app.conf.update(accept_content=["json", "pickle"])
        with pytest.raises(failwell.CannotResume, match="no saved message"):
            failwell.resume(result)


def test_arguments_that_json_cannot_hold_do_not_keep_it_from_ending():
    shop = build()
    with Worker(shop.app):
        first = shop.add.s(1).set(serializer="pickle").on_error(shop.echo.si({1}))
        result = (first | shop.echo.si({2})).on_error(shop.errback.s()).delay()
        with pytest.raises(ContentDisallowed):
            result.get()
    assert (result.state, [type(one) for one in shop.seen]) == ("FAILURE", [ContentDisallowed])


def test_a_worker_that_takes_no_json_runs_nothing_from_the_header():
    shop = build(accept_content=["msgpack"], result_accept_content=["json"])
    with Worker(shop.app) as worker:
        shop.add.s(1).set(serializer="pickle").on_error(shop.errback.s()).delay()
        worker.drain()
    assert worker.ran == []


def test_a_long_workflow_keeps_its_errback_and_a_header_that_rabbitmq_takes(headers):
    shop = build()
    with Worker(shop.app) as worker:
        first = shop.add.s(1).set(serializer="pickle").on_error(shop.errback.s())
        (first | group([shop.add.s(n) for n in range(500)])).delay()
        worker.drain()
    assert worker.ran == ["errback"]
    assert len(repr(headers[0])) < 64_000


def test_the_header_shows_nothing_that_a_serializer_may_hide(headers):
    pickle = serialization.registry._encoders["pickle"].encoder
    serialization.register("sealed", pickle, None, "application/x-sealed", "binary")
    shop = build()
    try:
        with Worker(shop.app):
            first = shop.add.s(1).set(serializer="sealed").on_error(shop.echo.si("hunter2"))
            (first | shop.echo.si("hunter2")).delay()
    finally:
        serialization.unregister("sealed")
    assert "echo" in repr(headers)
    assert "hunter2" not in repr(headers)


@pytest.mark.parametrize("default", ["json", "pickle"])
def test_an_accepted_message_looks_to_its_task_as_in_celery(headers, default):
    shop = build(accept_content=["json", "pickle"], task_serializer=default)
    look = shop.task(lambda self: list(self.request.headers or ()), bind=True, serializer="pickle")
    with Worker(shop.app):
        assert not [one for one in (look.s() | shop.echo.s()).delay().get() if "failwell" in one]
    assert ("failwell_outline" in headers[0]) == (default == "json")
