"""The bytes of each kind of payload, as format 1 has them."""

from datetime import date
from types import SimpleNamespace

import pytest
from kombu.exceptions import ContentDisallowed, EncodeError

from failwell.core.message import Message
from failwell.core.payloads import Payloads

PAYLOADS = Payloads(accept={"application/json"})
JSON = b'[{},{},"","","application/json","utf-8"]\n'
MSGPACK = b'[{},{},"","","application/x-msgpack","binary"]\n'
TABLE = b"AAAAJwNvZGRGAAAAHghfX3R5cGVfX1MAAAABeAlfX3ZhbHVlX19JAAAAAQ=="
#: A result backend whose format is not one that the app accepts for messages.
BACKEND = SimpleNamespace(serializer="msgpack", content_type="application/x-msgpack")


@pytest.mark.parametrize(
    ("headers", "properties", "tables"),
    [
        ({"id": "a"}, {"priority": 0}, b'{"id":"a"},{"priority":0}'),
        (
            {"compression": "gzip"},
            {"user_id": "ada"},
            b'{"failwell":{"headers":{"compression":"gzip"},"properties":{"user_id":"ada"}}},{}',
        ),
        (
            {"odd": {"__type__": "x", "__value__": 1}},
            {},
            b'{"failwell":{"table":"AAAAJwNvZGRGAAAAHghfX3R5cGVfX1MAAAABeAlfX3ZhbHVlX19JAAAAAQ=="}},{}',
        ),
    ],
    ids=["plain", "set aside", "beyond JSON"],
)
def test_a_message(headers, properties, tables):
    message = Message(headers, properties, "shop", "pay", "application/json", "utf-8", b"[\n]")
    data = b"[" + tables + b',"shop","pay","application/json","utf-8"]\n[\n]'
    assert PAYLOADS.encode_message(message) == data
    assert PAYLOADS.decode_message(data) == message


def test_a_value():
    data = JSON + b'{"__type__": "date", "__value__": "2030-01-02"}'
    assert PAYLOADS.encode_value(date(2030, 1, 2), "json") == data
    assert PAYLOADS.decode_value(data) == date(2030, 1, 2)


def test_a_retry():
    call, data = [[1], {"b": 2}, {"retries": 1}], JSON + b'[[1], {"b": 2}, {"retries": 1}]'
    assert PAYLOADS.encode_retry(call, "json") == data
    assert PAYLOADS.decode_retry(data) == call


def test_an_ending():
    ending = {"step": "failed", "state": "FAILURE", "traceback": None, "store_own": True}
    ending |= {"returnable": False, "error": {"exc_message": ["é"]}}
    data = b'{"step":"failed","state":"FAILURE","traceback":null,"store_own":true,'
    data += b'"returnable":false,"error":{"exc_message":["\\u00e9"]}}'
    assert PAYLOADS.encode_ending(ending) == data
    assert PAYLOADS.decode_ending(data) == ending


def test_a_join():
    join = {"group": "g", "size": 2, "header": None, "parts": [["a", 0, 7]]}
    data = MSGPACK + b"\x84\xa5group\xa1g\xa4size\x02\xa6header\xc0\xa5parts\x91\x93\xa1a\x00\x07"
    assert PAYLOADS.encode_join(join, BACKEND) == data
    assert PAYLOADS.decode_join(data, BACKEND) == join


def test_final_results():
    data = MSGPACK + b"\x81\xa1a\x07"
    assert PAYLOADS.encode_results({"a": 7}, BACKEND) == data
    assert PAYLOADS.decode_results(data, BACKEND) == {"a": 7}


def test_a_handler():
    text = "W3t9LHt9LCIiLCIiLCJhcHBsaWNhdGlvbi9qc29uIiwidXRmLTgiXQp7InRhc2siOiAidGVsbCJ9"
    assert PAYLOADS.encode_handler({"task": "tell"}, "json") == text
    assert PAYLOADS.decode_handler(text) == {"task": "tell"}


def test_checkpoints():
    done, data = {"loop": [1, "1"]}, b'{"loop":[1,"1"]}'
    assert PAYLOADS.encode_checkpoints(done) == data
    assert PAYLOADS.decode_checkpoints(data) == done


def test_a_format_that_the_app_does_not_accept_is_never_decoded():
    pickled = PAYLOADS.encode_value([], "pickle")
    for decode in (
        lambda: PAYLOADS.decode_value(pickled),
        lambda: PAYLOADS.decode_retry(pickled),
        lambda: PAYLOADS.decode_join(pickled, BACKEND),
        lambda: PAYLOADS.decode_results(pickled, BACKEND),
        lambda: PAYLOADS.decode_handler(PAYLOADS.encode_handler({}, "pickle")),
    ):
        with pytest.raises(ContentDisallowed):
            decode()


def test_a_value_that_the_serializer_cannot_hold_is_refused():
    with pytest.raises(EncodeError):
        PAYLOADS.encode_value(object(), "json")
