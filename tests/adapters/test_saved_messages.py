"""A message that failwell sends again is the message that was first sent."""

import json
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
from amqp import serialization as amqp
from celery import group
from kombu import Exchange
from kombu.utils import json as kombu_json

import failwell
from failwell.adapters.brokers.republishing import republish
from failwell.core.message import Message
from failwell.core.payloads import Payloads
from failwell.core.ticket import Ticket
from lab import Lab
from lab.versions import needs_celery
from support import wait_for

PAYLOADS = Payloads(accept=set())
#: What only an AMQP table can hold, or what kombu's JSON would take for one of its own types.
ODD = {
    "binary": b"\xff\0",
    "price": Decimal("1.25"),
    "when": datetime.fromisoformat("2030-01-02T03:04:05"),
    "lookalike": {"__type__": "mine", "__value__": 1},
}
with suppress(UnicodeDecodeError):  # No worker with py-amqp 5.1 can receive such a key.
    ODD |= amqp.loads("F", amqp.dumps("F", [{"keys": {b"\xff": 1}}]), 0)[0][0]
CONTENT = ("application/json", "utf-8", b"[[], {}, {}]")


@pytest.fixture(scope="module")
def labs(servers):
    started = {}

    def start(name):
        if name not in started:
            settings = {}
            if name == "quorum":
                needs_celery((5, 5), "quorum queues")
                settings = {
                    "task_default_queue_type": "quorum",
                    "task_default_exchange_type": "topic",
                    "broker_transport_options": {"confirm_publish": True},
                }
            lab = Lab(*servers("rabbitmq+redis" if name == "quorum" else name), **settings)
            started[name] = lab
            lab.worker(settings={"imports": ["apps.strict_backends.tasks"]}, concurrency=1)
            lab.patience = 45
        return started[name]

    yield start
    for lab in started.values():
        lab.close()


@pytest.mark.worker
@pytest.mark.parametrize(
    ("broker", "options"),
    [
        ("redis", {"job_owner": "ops", "job_tags": {"a": [1, None]}, "headers": {"mine": [1]}}),
        ("quorum", {"timestamp": 1234, "user_id": "guest", "app_id": "shop", "headers": ODD}),
    ],
    ids=["redis", "rabbitmq"],
)
def test_a_resume_sends_the_same_compression_headers_and_properties(labs, broker, options):
    lab = labs(broker)
    case = lab.case()
    step = case.step("X", task="show_message")
    result = step.apply_async(compression="bzip2", expiration=600, priority=3, **options)
    assert lab.ended(result).state == "failed"
    case.mend()
    assert lab.resume(result).get(timeout=30) == "X"
    first, second = case.events("message")
    for message in (first, second):
        for own in ("delivery_tag", "application_headers"):
            message["properties"].pop(own, None)
    assert first["compression"] == "application/x-bz2"
    assert {*options, "expiration"} - {"headers"} <= first["properties"].keys()
    assert options["headers"].keys() <= first["headers"].keys()
    assert second == first


@pytest.mark.worker
@pytest.mark.parametrize("shape", ["chain", "group"])
def test_quorum_queues_take_a_step_with_countdown_and_expires(labs, shape):
    lab = labs("quorum")
    case = lab.case()
    first, second = case.step("a"), case.step("b").set(countdown=1, expires=600)
    result = (first | second if shape == "chain" else group(first, second)).delay()
    assert result.get(timeout=30) == ("b(a())" if shape == "chain" else ["a()", "b()"])
    assert (lab.ended(result).state, case.names("start")) == ("succeeded", ["a", "b"])


@pytest.mark.worker
def test_a_message_that_was_delayed_waits_only_for_what_is_left(labs):
    lab = labs("quorum")
    from kombu.transport.native_delayed_delivery import calculate_routing_key

    case, context = lab.case(), lab.app.failwell_context

    def send_again(name, exchange, seconds_left):
        eta = (datetime.now(timezone.utc) + timedelta(seconds=seconds_left)).isoformat()
        headers = {"id": case.id(name), "task": "lab.step", "eta": eta}
        route = {"exchange": exchange, "routing_key": calculate_routing_key(86400, "celery")}
        body = json.dumps([[], {"case": case.name, "name": name}, {}])
        message = Message.of(headers, {}, route, (*CONTENT[:2], body))
        with lab.app.producer_or_acquire() as producer:
            republish(
                context.app, producer, message, Ticket(case.id(name), name), context.namespace
            )

    def waiting():
        with lab.app.connection() as connection:
            level = "celery_delayed_11"  # From 2,048 seconds on.
            return connection.default_channel.queue_declare(level, passive=True).message_count

    send_again("early", "celery_delayed_delivery", 3600)
    send_again("due", "celery_delayed_27", -1)
    case.wait("done")
    wait_for(lambda: waiting() == 1)
    assert case.names("start") == ["due"]


@pytest.mark.worker
def test_a_message_that_cannot_be_sent_again_fails_its_step(labs):
    lab = labs("redis")
    case = lab.case()
    result = case.step("X", "exception").set(queue="celery").delay()
    lab.ended(result)
    case.mend()
    broken = lab.new_app(task_publish_retry_policy={"no_such_option": 1})
    failwell.resume(result.id, app=broken)
    assert lab.ended(result).cause.error.type == "TypeError"
    assert lab.resume(result).get(timeout=30) == "X()"


def test_a_saved_message_takes_anything_and_keeps_to_its_first_format():
    headers = {"id": "x", "compression": "application/x-gzip", **ODD}
    properties = {"job_owner": "ops", "expiration": "5000", "user_id": "ada", "local": object()}
    route = {"exchange": Exchange("delayed"), "routing_key": "key"}
    packed = PAYLOADS.encode_message(Message.of(headers, properties, route, CONTENT))
    del properties["local"]
    read = PAYLOADS.decode_message(packed)
    assert read == Message(headers, properties, "delayed", "key", *CONTENT)
    # The first release reads six parts, and publishes the body with those headers and properties.
    head, _, body = packed.partition(b"\n")
    old_headers, old_properties, *_ = parts = kombu_json.loads(head)
    assert (len(parts), body, old_properties) == (6, CONTENT[2], {"job_owner": "ops"})
    assert "compression" not in old_headers


def test_a_header_that_cannot_be_read_back_does_not_spoil_a_saved_message():
    headers = {"id": "x", "keys": {b"\xff": 1}}
    packed = PAYLOADS.encode_message(Message.of(headers, {}, {}, CONTENT))
    assert PAYLOADS.decode_message(packed).headers["id"] == "x"


def test_a_saved_message_holds_nothing_of_one_delivery():
    headers = {"id": "x", "expires": "2030-01-01", "x-death": [{}], "x-first-death-queue": "q"}
    properties = {"delivery_tag": "t", "delivery_info": {}, "body_encoding": "base64"}
    properties |= {"application_headers": headers, "expiration": "5000", "priority": 0}
    packed = PAYLOADS.encode_message(Message.of(headers, properties, {}, CONTENT))
    head = packed.partition(b"\n")[0]
    assert json.loads(head)[:2] == [{"id": "x", "expires": "2030-01-01"}, {"priority": 0}]


def test_on_end_refuses_a_handler_whose_arguments_must_not_be_saved():
    with Lab("memory://") as lab:
        step, unsaved = lab.app.tasks["lab.add"].s(1, 2), lab.app.tasks["lab.unsaved"]
        with pytest.raises(ValueError, match="resumable=False"):
            failwell.on_end(step, unsaved.s(password="hunter2"))
        assert failwell.on_end(step, unsaved.s()) is step
