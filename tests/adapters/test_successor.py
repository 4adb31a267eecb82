"""The shortcut for a step's successor sends what Celery would have sent, or leaves it to Celery."""

import json
import random
from functools import wraps

import pytest
import redis
from celery import Celery, Task, signals
from kombu import Exchange, Queue

from failwell.adapters import compat, successor

pytestmark = [
    pytest.mark.skipif(not compat.KNOWS_SENDING, reason="there is no shortcut"),
    pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning"),
]

NEXT = {"task": "ship", "args": [], "kwargs": {}, "options": {"task_id": "next"}}
CALL = {"task_id": "own", "parent_id": "parent", "root_id": "root", "reply_to": "me"}


def by_amount(name, args, kwargs, options, task=None):
    return {"queue": "large", "priority": 3} if args and args[0] else None


SETTINGS = {
    "task_routes": [
        [by_amount],
        {"charge": "routed"},
        {"charge": {"queue": "routed", "job_owner": "ops"}},
        {"charge": {"argsrepr": "(hidden)"}},
    ],
    "task_queues": [[Queue("celery", Exchange("shop", "topic"), "celery")]],
    "task_default_queue": ["usual"],
    "task_default_priority": [6],
    "task_compression": ["zlib"],
    "task_send_sent_event": [True],
    "task_repr_maxlevels": [1, 0],
    "task_inherit_parent_priority": [True],
    "task_ignore_result": [True],
    "task_time_limit": [60],
}
TASK_OPTIONS = {
    "queue": ["own"],
    "priority": [0, 9],
    "serializer": ["pickle"],
    "delivery_mode": [1],
    "time_limit": [30],
    "soft_time_limit": [10, 90],
    "ignore_result": [True, False],
    "typing": [False],
}
OPTIONS = {
    "chain": [[], [NEXT, NEXT]],
    "link": [NEXT, [NEXT]],
    "link_error": [NEXT, [NEXT, NEXT]],
    "group_id": ["group"],
    "group_index": [0, 4],
    "chord": [NEXT],
    "queue": ["asked", None],
    "priority": [0, 3, None],
}
UNKNOWN = {
    "headers": [{"tenant": "ü"}],
    "eta": ["2040-01-01T00:00:00+00:00"],
    "ignore_result": [True],
    "shadow": ["other"],
    "reply_to": [None],
}
ARGUMENTS = [
    ((), {}),
    (None, None),
    ((0,), {}),
    (([[[["é" * 2000]]]],), {"currency": {"a": {"b": 1}}}),
    ((1, 2, 3), {}),
]


def some(rng, choices, share):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < share}


def charge(amount=None, currency=None):
    pass


def outcome(url, send, seed):
    """All that the broker, a receiver and the caller see of one call."""
    rng, seen = random.Random(seed), []
    client = redis.Redis.from_url(url)
    client.flushdb()

    def receive(sender, signal, headers, **given):
        seen.append(repr(sorted(given.pop("properties").items())) + repr(sorted(given.items())))
        headers["trace"] = "1"

    with Celery("shop", broker=url, set_as_current=False) as app:
        app.conf.update(some(rng, SETTINGS, 0.25))
        task = app.task(name="charge", shared=False, lazy=False, **some(rng, TASK_OPTIONS, 0.25))(
            charge
        )
        options = CALL | some(rng, OPTIONS, 0.4) | some(rng, UNKNOWN, 0.04)
        signals.before_task_publish.connect(receive)
        try:
            result = send(task, *rng.choice(ARGUMENTS), options)
            seen.append((type(result) is app.AsyncResult, result.id, result.ignored))
        except (TypeError, ValueError) as error:
            seen.append(repr(error))
        finally:
            signals.before_task_publish.disconnect(receive)
        own_reply_to = app.thread_oid
    for key in sorted(client.scan_iter(_type="list")):
        message = json.loads(client.lpop(key))
        del message["properties"]["delivery_tag"]
        seen.append((key, message))
    return repr(seen).replace(own_reply_to, "own") if options["reply_to"] is None else seen


def directly(task, args, kwargs, options):
    return successor._send_directly(task, task.apply_async, args, kwargs, options)


def test_random_calls_come_to_the_same(redis_server):
    url, sent_directly = redis_server.fresh(), []

    def plainly(task, args, kwargs, options):
        return task.apply_async(args, kwargs, **options)

    def quickly(task, args, kwargs, options):
        result = directly(task, args, kwargs, options)
        sent_directly.append(result is not None)
        return result or plainly(task, args, kwargs, options)

    for seed in range(150):
        assert outcome(url, quickly, seed) == outcome(url, plainly, seed), seed
    assert 75 < sum(sent_directly) < len(sent_directly)


class Once(Task):
    def apply_async(self, *args, **options):
        return super().apply_async(*args, **options)


class Renamed(Task):
    def shadow_name(self, args, kwargs, options):
        return "other"


def traced(app):
    send_task = app.send_task

    @wraps(send_task)
    def wrapper(*args, **options):
        return send_task(*args, **options)

    app.send_task = wrapper


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"base": Once}, None),
        ({"base": Renamed}, None),
        ({"expires": 60}, None),
        ({}, traced),
        ({}, lambda app: setattr(app.conf, "task_always_eager", True)),
        ({}, lambda app: app.conf.update(task_protocol=1)),
    ],
    ids=["apply_async", "shadow_name", "expires", "traced", "eager", "protocol_1"],
)
def test_it_steps_aside(redis_server, options, change):
    with Celery("shop", broker=redis_server.fresh(), set_as_current=False) as app:
        usual = app.task(name="usual", shared=False, lazy=False)(charge)
        task = app.task(name="charge", shared=False, lazy=False, **options)(charge)
        assert directly(usual, (), {}, CALL).id == "own"
        if change:
            change(app)
        assert directly(task, (), {}, CALL) is None


def test_a_task_that_is_written_as_a_class_is_sent(redis_server):
    """Celery gives it no check of its arguments."""

    class Ship(Task):
        name = "ship"

        def run(self):
            pass

    with Celery("shop", broker=redis_server.fresh(), set_as_current=False) as app:
        assert directly(app.register_task(Ship()), (), {}, CALL).id == "own"
