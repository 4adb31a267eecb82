"""``each`` outside any task: isolation and the limits on failures."""

import itertools
import uuid
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded, WorkerShutdown

import failwell
from failwell import TooManyFailures, each


def play(script, **options):
    """In the script, ``x`` fails, ``s`` stops and anything else succeeds."""
    loop = each(enumerate(script), key=lambda pair: pair[0], **options)
    for item in loop:
        with item as (_, what):
            if what == "x":
                raise ValueError("bad")
            if what == "s":
                raise failwell.Stop("gone")
    return loop


def test_it_counts_and_logs_one_line_for_each_and_one_traceback_for_each_cause(caplog):
    loop = play(".xsx.")
    assert (loop.succeeded, loop.stopped, loop.failed, loop.failed_keys) == (2, 1, 2, [1, 3])
    lines = [(record.levelname, bool(record.exc_info)) for record in caplog.records]
    assert lines == [("ERROR", True)] + [("WARNING", False)] * 3
    assert caplog.messages[-1].endswith("2 succeeded, 1 stopped, 2 failed")


def test_a_clean_loop_logs_nothing(caplog):
    with caplog.at_level("DEBUG"):
        play("...")
    assert caplog.records == []


@pytest.mark.parametrize(
    ("script", "limit", "fails"),
    [
        ("." + "x" * 19 + "." + "x" * 19, None, False),
        ("." + "x" * 20, None, True),
        ("." + "xs" * 20, None, True),
        ("xsx", None, True),
        ("sss", None, False),
        ("", None, False),
        ("xxx", 3, False),
        (".x.x.x.x", 3, True),
        ("x" * 30, " 30 ", False),
        (".x", 0, True),
        ("x" + "." * 9, 0.1, False),
        ("xx" + "." * 8, 0.1, True),
        ("xx" + "." * 8, "20%", False),
    ],
)
def test_the_limit(script, limit, fails):
    if not fails:
        assert play(script, max_failures=limit).failed == script.count("x")
        return
    with pytest.raises(TooManyFailures) as caught:
        play(script, max_failures=limit)
    assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize("limit", [None, 0.1])
def test_an_endless_outage_is_read_lazily_and_ends(limit):
    with pytest.raises(TooManyFailures, match="20"):
        play(itertools.repeat("x"), max_failures=limit)


@pytest.mark.parametrize(
    "error",
    [Retry, Ignore, Reject, SoftTimeLimitExceeded, WorkerShutdown, KeyboardInterrupt, SystemExit],
)
def test_celerys_signals_pass_through(error):
    loop = each([1, 2])
    with pytest.raises(error), next(iter(loop)):
        raise error
    assert loop.failed == 0


def test_a_declared_exit_ends_only_its_item():
    app = Celery("loops", broker="memory://", set_as_current=False)
    failwell.install(app)
    app.conf.failwell_stop_on = [SystemExit]

    @app.task(shared=False)
    def check():
        loop = each("ab")
        for item in loop:
            with item:
                raise SystemExit(1)
        return loop.stopped

    assert check.apply().get() == 2


def test_break_and_continue_count_as_success():
    loop = each(range(9))
    for item in loop:
        with item as number:
            if number < 2:
                continue
            break
    assert (loop.succeeded, loop.failed) == (3, 0)


def test_keys():
    token = uuid.uuid4()
    loop = each(["a", 7, token, SimpleNamespace(pk=3), {"no": "key"}], max_failures=9)
    for item in loop:
        with item:
            raise ValueError
    assert loop.failed_keys == ["a", 7, token, 3, "#5"]


def test_mistakes_show_the_right_form():
    with pytest.raises(TypeError, match="with item as user"):
        list(each([1, 2]))
    with pytest.raises(TypeError, match="with item as user"):
        _ = next(iter(each([SimpleNamespace(email="a")]))).email
    with pytest.raises(TypeError, match="Pass key="):
        next(iter(each([{"id": 1}], checkpoint=True)))
    with pytest.raises(TypeError, match="lambda"):
        each([], key="id")
    for limit in (-1, "lots", 1.5, "150%"):
        with pytest.raises(ValueError, match="a count such as 50"):
            each([], max_failures=limit)
