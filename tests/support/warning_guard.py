"""A pytest plugin: a test with a worker fails on a failwell warning that it did not expect."""

import warnings

import pytest

from support.logs import LogWatch

_WATCH = pytest.StashKey[LogWatch]()
_SHOWN = 20


class SlowJournalWarning(UserWarning):
    pass


def pytest_configure(config):
    config.stash[_WATCH] = watch = LogWatch()
    config.add_cleanup(watch.close)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    patterns = [pattern for mark in item.iter_markers("expects_log") for pattern in mark.args]
    item.config.stash[_WATCH].begin_test(patterns)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _checked(item, "call"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """A shared fixture ends in the teardown of its last test, so this hears its workers stop."""
    return (yield from _checked(item, "teardown"))


def _checked(item, phase):
    __tracebackhide__ = True
    try:
        result = yield
    except (Exception, pytest.fail.Exception):
        item.add_report_section(phase, "unexpected failwell log", _unexpected(item))
        raise
    if lines := _unexpected(item):
        advice = "Mend the cause or, if the test provokes it, add @pytest.mark.expects_log(regex)."
        pytest.fail(f"failwell logged what no test expected:\n{lines}\n{advice}", pytrace=False)
    return result


def _unexpected(item):
    lines = item.config.stash[_WATCH].unexpected()
    if not item.get_closest_marker("worker"):
        lines = [line for line in lines if line.worker]
    if slow := [line for line in lines if line.from_load]:
        warnings.warn(str(slow[0]), SlowJournalWarning, stacklevel=1)
    lines = [str(line) for line in lines if not line.from_load]
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "\n".join(lines[:_SHOWN] + more)
