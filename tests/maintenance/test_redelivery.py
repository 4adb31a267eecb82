"""On Redis, the messages of a worker that has died, or lost its connection."""

import re
import signal

import pytest
import redis

from lab import Lab
from lab.fleet import start_together
from support import Redis, wait_for

pytestmark = [pytest.mark.worker, pytest.mark.expects_log(r"is lost: \S+ died")]

ROOMY = {"worker_prefetch_multiplier": 10, "failwell_lease": "1s"}
RESCUER = {"pool": "solo", "args": ["-Q", "idle"]}


@pytest.fixture
def broker(redis_server):
    with redis.Redis.from_url(url := redis_server.fresh()) as client:
        client.url = url
        yield client


def etas(lab, worker):
    inspect = lab.app.control.inspect([worker.name], timeout=30)
    return [one["eta"] for one in inspect.scheduled()[worker.name]]


def test_a_dead_workers_messages_come_back_once_and_as_they_were(broker):
    """With a key prefix, a topic exchange and a journal on another server."""
    prefix = {"broker_transport_options": {"global_keyprefix": "shop:"}}
    with Lab(broker.url, "sqlite", lab_topic=True, **prefix, **ROOMY) as lab:
        lab.settings["failwell_backend"] = f"sqlite:///{lab.folder}/journal.db"
        lab.app.conf.update(lab.settings)
        case = lab.case()
        victim, rescuer = start_together(lab, {"args": ["-Q", "celery,left"]}, RESCUER)
        started = case.step("started", gate="go").delay()
        case.step("late", task="late", gate="go").delay()
        case.wait("start", 2)
        wait_for(lambda: broker.hlen("shop:unacked") == 1)
        right = lab.app.amqp.queues["right"]
        sent = {
            "low": {"priority": 9},
            "first": {},
            "second": {},
            "topic": {"exchange": right.exchange, "routing_key": "news.both", "declare": [right]},
            "tomorrow": {"countdown": 86_400},
        }
        for count, (name, options) in enumerate(sent.items(), 2):
            case.step(name).apply_async(**options)
            wait_for(lambda count=count: broker.hlen("shop:unacked") == count)
        [eta] = etas(lab, victim)
        victim.kill()

        wait_for(lambda: "Put 6 messages of a dead worker back" in rescuer.log())
        assert broker.keys("shop:unacked*") == []
        assert (broker.llen("shop:right"), broker.llen("shop:left")) == (1, 1)
        case.open()
        for queue in ("celery", "left"):
            lab.app.control.add_consumer(queue, destination=[rescuer.name])
        done = [one["name"] for one in case.wait("done", 5)]
        assert [name for name in done if name != "topic"] == ["late", "first", "second", "low"]
        assert (etas(lab, rescuer), lab.ended(started).cause.state) == ([eta], "lost")
        assert case.names("start").count("started") == 1
        wait_for(lambda: [broker.hlen(key) for key in broker.keys("shop:unacked.*")] == [1])


def pubsub_calls(broker):
    counts = broker.info("commandstats")
    return sum(one["calls"] for name, one in counts.items() if "pubsub" in name)


def test_nothing_is_taken_from_a_frozen_worker_or_from_a_later_holder(broker):
    with Lab(broker.url, broker.url, **ROOMY) as lab:
        case, (victim, rescuer) = lab.case(), start_together(lab, {"concurrency": 1}, RESCUER)
        started = case.step("started", gate="go").delay()
        case.wait_started("started")
        lab.seen(case.step("tomorrow").apply_async(countdown=86_400))
        wait_for(lambda: broker.hlen("unacked") == 1)
        victim.signal(signal.SIGSTOP, group=True)
        plain = lab.worker(install=False, pool="solo")
        assert lab.ended(started).cause.state == "lost"
        # The plain worker would take it. Each look at the holders asks who is subscribed.
        asked = pubsub_calls(broker)
        wait_for(lambda: pubsub_calls(broker) > asked + 4 or "received" in plain.log())
        assert "received" not in plain.log()

        lab.redeliver()
        wait_for(lambda: "received" in plain.log())
        victim.kill()
        wait_for(lambda: broker.scard("failwell:lab:consumers") == 1)
        assert "back in their queues" not in rescuer.log()
        assert (broker.hlen("unacked"), broker.keys("unacked.*")) == (1, [])


@pytest.mark.expects_log(r"journal at \S+ is unreachable")
def test_a_worker_outlives_a_restart_of_redis_and_runs_what_it_held():
    with Redis(persistent=True) as server, Lab(server.url, **ROOMY) as lab:
        case, worker = lab.case(), lab.worker(concurrency=1)
        case.step("late", task="late", gate="go").delay()
        case.wait_started("late")
        # It cannot start before the restart, since the one process is busy.
        lab.seen(case.step("soon").apply_async(countdown=0.1))
        server.stop()
        wait_for(lambda: re.search("Cannot connect|Unrecoverable", worker.log()))
        server.start()
        assert "Unrecoverable" not in worker.log()
        wait_for(lambda: "Put 1 messages of a lost connection back" in worker.log())
        case.open()
        case.wait("done", 2)
        assert case.names("start") == ["late", "soon"]
        with redis.Redis.from_url(server.url) as broker:
            wait_for(lambda: not broker.keys("unacked") + broker.keys("unacked.*"))


@pytest.mark.expects_log("cannot write to the broker")
def test_a_broker_that_refuses_the_notes_still_delivers(broker):
    keys = ["~unacked", "~unacked_*", "~celery*", "~_kombu*", "~failwell:*", "~*pidbox*"]
    user = ["--user", "shop", "on", ">secret", "&*", "+@all", *keys]
    with Redis(user) as server:
        url = server.url.replace("//", "//shop:secret@")
        with Lab(url, broker.url) as lab:
            worker = lab.worker(pool="solo")
            assert lab.case().step("a").delay().get(timeout=30) == "a()"
            assert "wait for the visibility timeout" in worker.log()
