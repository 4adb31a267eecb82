"""A journal that answers, but slowly."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

import pytest
from celery import chain

from failwell.store.guard import Journal
from lab import Lab
from support import Proxy, Redis, wait_for
from support.journals import HOUR, Place, claim, close, location_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

#: Only a heartbeat sends this.
BEAT = '"SETNX"'


class SlowProxy(Proxy):
    """Holds each request back for ``delay``, and remembers it."""

    def __init__(self, server):
        self.delay, self.requests = 0, []
        self.before_forwarding = lambda: time.sleep(self.delay)
        super().__init__(server)

    def count(self, text):
        return sum(text.encode() in request.replace(b"\\", b"") for request in list(self.requests))

    def _pump(self, link, source, sink):
        super()._pump(link, _Watched(source, self) if source is link.client else source, sink)


class _Watched:
    def __init__(self, socket, proxy):
        self._socket, self._proxy = socket, proxy

    def recv(self, size):
        if data := self._socket.recv(size):
            self._proxy.requests.append(data)
            self._proxy.before_forwarding()
        return data


@pytest.fixture
def proxied(request):
    kind = getattr(request, "param", "redis")
    with (
        Place(request, kind) as place,
        SlowProxy(request.getfixturevalue(f"{kind}_server")) as proxy,
    ):
        journal = Journal(location_of(proxy.through(place.url)), place.namespace)
        place.callback(journal.disconnect)
        wait_for(lambda: journal.ask(beat, probe=True))
        journal.store.now()
        yield journal, proxy, place.store


def beat(store):
    store.beat("boot", "", HOUR)
    return True


def now(store):
    return store.now()


def settle():
    """Waits for the journal to have made up its mind that all is well."""
    wait_for(lambda: all(thread.name != "failwell_pace" for thread in threading.enumerate()))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("proxied", ["postgres"], indirect=True)
def test_tasks_keep_off_it_while_the_chores_go_on(proxied, caplog):
    """Preparing a statement takes two round trips, so at first it looks like an outage."""
    journal, proxy, direct = proxied
    proxy.delay = 0.5
    assert journal.ask(lambda store: store.find("run"), probe=True) is None
    caplog.clear()
    wait_for(lambda: journal.slow, 20, "tasks to leave the journal")
    assert journal.ask(lambda store: [store.load("run")], probe=True)
    assert journal.ask(lambda store: pytest.fail("A task is back on the slow journal")) is None
    assert not journal.down
    with journal.in_background():
        assert journal.ask(now)
    for run in "ab":
        journal.keep([claim(run), close(run)])
    assert journal.replay(stopping=lambda: True) is False
    proxy.delay = 0.15  # Not yet quick enough to go back to.
    wait_for(journal.replay)
    assert journal.slow
    assert direct.count(["state:succeeded"]) == [[2]]
    proxy.delay = 0
    wait_for(lambda: journal.ask(now))
    [warning] = warnings(caplog)
    assert "is slow" in warning


def test_a_few_slow_answers_and_a_long_call_change_nothing(proxied, caplog):
    journal, proxy, _ = proxied
    delays = iter([0.3, 0.3, 0.3])
    proxy.before_forwarding = lambda: time.sleep(next(delays, 0.02))
    assert journal.ask(now)
    settle()
    assert journal.ask(lambda store: [now(store) for _ in range(20)], probe=True)
    settle()
    assert journal.ask(now)
    assert warnings(caplog) == []


def test_a_process_that_stands_still_does_not_blame_the_journal(proxied):
    journal, proxy, _ = proxied
    context = multiprocessing.get_context("fork")
    ready = context.Event()

    def work():
        journal.ask(now)
        ready.set()
        answers = [journal.ask(now, probe=True) and journal.ask(now) for _ in range(5)]
        os._exit(0 if all(answers) else 1)

    def freeze():
        if ready.is_set():
            with frozen, suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGSTOP)
                time.sleep(0.3)
                os.kill(process.pid, signal.SIGCONT)

    frozen, process = threading.Lock(), context.Process(target=work, daemon=True)
    proxy.before_forwarding = freeze
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.worker
@pytest.mark.expects_log("The journal at .* is slow")
def test_a_worker_runs_at_full_speed_and_its_records_catch_up(redis_server):
    with (
        Redis() as server,
        SlowProxy(server) as proxy,
        Lab(redis_server.fresh(), redis_server.fresh(), failwell_backend=server.url) as lab,
    ):
        settings = {"failwell_backend": proxy.url, "failwell_lease": "5s"}
        lab.worker(settings=settings | {"worker_max_tasks_per_child": 10})
        results = []

        def steps_that_waited(count):
            """At most: those that were replayed meanwhile count too."""
            case, names = lab.case(), [f"s{number}" for number in range(count)]
            results.append(chain(case.steps(names)).delay())
            case.wait("done", count)
            return sum(proxy.count(f'"id":"{case.id(name)}"') > 0 for name in names)

        assert steps_that_waited(2) == 2
        proxy.delay = 0.5
        wait_for(lambda: not steps_that_waited(1), 30, "a step that does not wait")
        beats = proxy.count(BEAT)
        wait_for(lambda: proxy.count(BEAT) >= beats + 2, what="two slow beats")
        assert steps_that_waited(15) < 12
        assert lab.ended(results[-2].id).state == "succeeded"

        proxy.delay = 0
        runs = [lab.seen(one.id, lambda run: run.state == "succeeded") for one in results]
        assert [step.state for step in runs[-1].steps] == ["succeeded"] * 15
        wait_for(lambda: steps_that_waited(2) == 2, what="steps to use the journal again")


@pytest.mark.parametrize("named", [False, True], ids=["found", "named"])
def test_a_journal_on_the_brokers_slow_server_is_not_left(redis_server, caplog, named):
    with SlowProxy(redis_server) as proxy:
        settings = {"failwell_backend": proxy.through(redis_server.fresh())} if named else {}
        with Lab(proxy.through(redis_server.fresh()), **settings) as lab:
            journal = lab.app.failwell_context.journal
            wait_for(lambda: journal.ask(now, probe=True))
            proxy.requests.clear()
            proxy.delay = 0.3
            assert all(journal.ask(now) for _ in range(7))
            assert (len(proxy.requests), warnings(caplog)) == (7, [])


def test_nor_is_one_in_the_results_slow_postgresql(redis_server, postgres_server, caplog):
    with (
        SlowProxy(postgres_server) as proxy,
        Lab(redis_server.fresh(), f"db+{proxy.through(postgres_server.fresh())}") as lab,
    ):
        journal = lab.app.failwell_context.journal
        wait_for(lambda: journal.ask(now, probe=True))
        caplog.clear()
        proxy.delay = 0.5
        assert journal.ask(lambda store: store.find("run")) == []
        assert warnings(caplog) == []
