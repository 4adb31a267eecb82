"""A Redis broker's key prefix may be ``None``, as ``os.environ.get`` gives it."""

import redis
from celery import Celery

from failwell.adapters.brokers import broker_on
from failwell.adapters.brokers.redis_line import keep_a_producer


def test_a_key_prefix_of_none_is_no_prefix(redis_server):
    url, options = redis_server.fresh(), {"global_keyprefix": None}
    app = Celery("line", broker=url, set_as_current=False, broker_transport_options=options)
    with app, app.connection() as connection, redis.Redis.from_url(url) as client:
        keep_a_producer(app)
        for _ in range(2):
            app.send_task("warm", queue="warm")
        broker, channel, taken = broker_on(connection), connection.default_channel, []
        assert ("warm" in broker.queues(), broker.glance("warm")[0]) == (True, 2)
        broker.unacked("line", "worker").watch(channel, set())
        channel.basic_consume("warm", False, taken.append, "consumer")
        connection.drain_events(timeout=30)
        assert client.hlen("unacked.failwell.worker") == 1
        taken[0].ack()
        assert client.keys("unacked*") == []
