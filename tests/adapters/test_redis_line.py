"""A worker's quick way to a Redis broker sends what kombu sends, and fails as kombu fails."""

import json
import os
import random
from contextlib import contextmanager

import pytest
import redis
from celery import Celery

from failwell.adapters.brokers import broker_on
from failwell.adapters.brokers.redis_line import keep_a_producer
from support import Redis


@contextmanager
def sender(url, quick, **settings):
    with Celery("line", broker=url, set_as_current=False) as app:
        app.conf.update(task_publish_retry=False, **settings)
        if quick:
            keep_a_producer(app)
        for _ in range(2):
            app.send_task("warm", queue="warm")
        yield app


def queued(url):
    """Each list's messages, without what is new in every one."""
    with redis.Redis.from_url(url) as client:
        lists = {key: client.lrange(key, 0, -1) for key in client.scan_iter(_type="list")}
    found = {key: [*map(json.loads, raw)] for key, raw in lists.items() if b"warm" not in key}
    for messages in found.values():
        for message in messages:
            assert message["properties"].pop("delivery_tag")
    return found


def some_options(rng, number):
    choices = {
        "queue": ["orders", "bücher", "a:b"],
        "priority": [0, 1, 3, 7, 9, 200],
        "headers": [{"tenant": "ü"}],
        "compression": ["zlib"],
        "serializer": ["json", "pickle"],
        "job_owner": ["ops"],
    }
    chosen = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
    return chosen | {"task_id": f"id-{number}", "reply_to": "me", "args": (number, "é")}


@pytest.mark.parametrize(
    "transport",
    [{}, {"global_keyprefix": "shop_"}, {"sep": ":", "priority_steps": list(range(10))}],
    ids=["default", "prefix", "priorities"],
)
def test_the_queues_hold_the_same(redis_server, transport):
    found = []
    for quick in (False, True):
        url, rng = redis_server.fresh(), random.Random(1)
        with sender(url, quick, broker_transport_options=transport) as app:
            for number in range(100):
                app.send_task("charge", **some_options(rng, number))
            with app.producer_or_acquire() as producer:
                assert hasattr(producer.channel, "failwell_line") == quick
        found.append(queued(url))
    assert sum(map(len, found[0].values())) == 100
    assert found[1] == found[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"broker_pool_limit": None},
        {"broker_transport_options": {"max_connections": 2}},
        {"broker_transport_options": {"retry_on_timeout": True}},
    ],
    ids=str,
)
def test_it_steps_aside(redis_server, settings):
    with sender(redis_server.fresh(), True, **settings) as app, app.producer_or_acquire() as one:
        assert not hasattr(one.channel, "failwell_line")


def test_a_message_whose_tag_is_a_number_is_taken_and_acknowledged(redis_server):
    with sender(url := redis_server.fresh(), False) as app, app.connection() as connection:
        client, channel, taken = redis.Redis.from_url(url), connection.default_channel, []
        message = json.loads(client.lpop("warm"))
        message["properties"]["delivery_tag"] = 1
        client.lpush("php", json.dumps(message))
        broker_on(connection).unacked("line", "worker").watch(channel, set())
        channel.basic_consume("php", False, taken.append, "consumer")
        connection.drain_events(timeout=30)
        assert (client.hkeys("unacked"), client.hkeys("unacked.failwell.worker")) == (
            [b"1"],
            [b"1"],
        )
        taken[0].ack()
        assert client.keys("unacked*") == []


@pytest.mark.parametrize(
    "unusual",
    [{"max_connections": 3}, {"retry_on_timeout": True, "global_keyprefix": "shop_"}],
    ids=["few connections", "retries and a prefix"],
)
def test_an_unusual_channel_takes_and_acknowledges_by_kombus_client(redis_server, unusual):
    url, prefix = redis_server.fresh(), unusual.get("global_keyprefix", "")
    with sender(url, False, broker_transport_options=unusual) as app, app.connection() as line:
        client, channel, taken = redis.Redis.from_url(url), line.default_channel, []

        def unacked():
            hashes = (client.hkeys(f"{prefix}unacked{end}") for end in ("", ".failwell.worker"))
            return [*map(set, hashes), set(client.zrange(f"{prefix}unacked_index", 0, -1))]

        broker_on(line).unacked("line", "worker").watch(channel, set())
        channel.basic_consume("warm", False, taken.append, "consumer")
        while len(taken) < 2:
            line.drain_events(timeout=30)
        first, second = (message.delivery_tag.encode() for message in taken)
        assert unacked() == [{first, second}] * 3
        taken[0].ack()
        assert unacked() == [{second}] * 3
        taken[1].reject(requeue=True)
        assert (unacked(), client.llen(f"{prefix}warm")) == ([set()] * 3, 1)
        assert not hasattr(channel, "failwell_line")


def test_a_connection_that_the_server_closed_loses_no_message():
    with Redis() as server, sender(server.url, True) as app:
        app.send_task("charge")
        redis.Redis.from_url(server.url).client_kill_filter(_type="normal")
        app.send_task("charge")
        assert len(queued(server.url)[b"celery"]) == 2


def test_a_refusal_raises_the_same_error_and_the_next_message_goes():
    raised = []
    with Redis() as server:
        client = redis.Redis.from_url(server.url)
        for quick in (False, True):
            with sender(server.fresh(), quick) as app:
                app.send_task("charge")
                client.config_set("maxmemory", 1)
                with pytest.raises(Exception, match="maxmemory") as caught:
                    app.send_task("charge")
                client.config_set("maxmemory", 0)
                app.send_task("charge")
                assert len(queued(app.conf.broker_url)[b"celery"]) == 2
            raised.append(caught.type)
    assert raised[0] is raised[1]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_does_not_use_its_parents_producer(redis_server):
    with sender(redis_server.fresh(), True) as app:
        with app.producer_or_acquire() as parents:
            pass
        if (pid := os.fork()) == 0:
            try:
                with app.producer_or_acquire() as own:
                    os._exit(own is parents)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0


def test_an_acknowledgement_outlasts_a_closed_connection_and_raises_a_refusal():
    with Redis() as server, sender(server.url, False) as app, app.connection() as connection:
        client, channel, taken = redis.Redis.from_url(server.url), connection.default_channel, []
        broker_on(connection).unacked("line", "worker").watch(channel, set())
        channel.basic_consume("warm", False, taken.append, "consumer")
        while len(taken) < 2:
            connection.drain_events(timeout=30)
        client.client_kill_filter(_type="normal")
        taken[0].ack()
        assert client.hkeys("unacked") == [taken[1].delivery_tag.encode()]
        client.set("unacked_index", "no sorted set")
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            taken[1].ack()
