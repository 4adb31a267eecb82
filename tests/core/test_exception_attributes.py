"""An exception's attribute comes back from ``get()`` exactly, or not at all."""

import http
import pickle

import pytest
from celery import Celery

import failwell
from failwell.testing import Worker


class Plain(Exception):
    pass


class Misread(Exception):
    """Celery calls this with the message."""

    def __init__(self, password):
        super().__init__("refused")
        self.password = password


class Printing(Exception):
    def __init__(self, *, token):
        super().__init__("refused")
        self.token = token

    def __str__(self):
        return f"{self.token} was refused"


@pytest.fixture(scope="module")
def back():
    app = Celery("attributes", broker="memory://", backend="cache+memory://", set_as_current=False)
    failwell.install(app)
    errors = []

    @app.task(name="fail", shared=False)
    def fail(password):
        raise errors.pop()

    def through_get(error, **attributes):
        vars(error).update(attributes)
        errors.append(error)
        result = fail.delay("hunter2")
        worker.drain()
        with pytest.raises(type(error)) as caught:
            app.AsyncResult(result.id).get()
        assert caught.value is not error
        return caught.value

    with Worker(app) as worker:
        yield through_get


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokens", 5000),
        ("usage", {"prompt_tokens": 10, "parts": [{"token_count": 2}]}),
        ("authorization_required", True),
        ("pair", (1, [2, (3,)])),
        ("by_id", {1: "a", None: {2}}),
        ("body", b"\xff"),
        ("text", "a\0b\udc80"),
        ("large", 2**100),
        ("typed", {"__type__": "decimal", "__value__": "1"}),
    ],
    ids=lambda one: ascii(one)[:20],
)
def test_it_comes_back_exactly(back, name, value):
    assert repr(vars(back(Plain("over"), **{name: value}))) == repr({name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("api_token", "abc"),
        ("pin", 1234),
        ("request", {"tries": [{"headers": {"Authorization": "x"}}]}),
        ("url", "https://ada:s3cr3t@host"),
        ("detail", ["hunter2 is wrong"]),
        ("body", "x" * 5000),
        ("status", http.HTTPStatus.NOT_FOUND),
    ],
    ids=lambda one: ascii(one)[:20],
)
def test_or_not_at_all(back, name, value):
    assert vars(back(Plain("over"), code=7, **{name: value})) == {"code": 7}


def test_one_that_is_left_out_is_not_made_up_from_the_message(back):
    assert vars(back(Misread("hunter2"))) == {}


def test_an_error_can_be_printed_without_the_attribute_that_it_prints(back):
    error = back(Printing(token="s3cr3t"))
    assert (vars(error), str(error), type(error).__name__) == ({}, "refused", "Printing")
    assert pickle.dumps(error)
