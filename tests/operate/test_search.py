"""What a search finds, in ``failwell.testing``. ``store/test_search.py`` has the other stores."""

from datetime import datetime, timedelta, timezone
from uuid import UUID

import pytest

import failwell
from apps.in_memory import build
from failwell.testing import Worker

ID = "0b1c2d3e-4455-4677-8899-aabbccddeeff"
CALLS = {
    "137": {"order": 137, "currency": "EUR"},
    "1370": {"order": 1370, "currency": "USD", "sub_order": 137},
    "decimal": {"order": 137.5, "rate": 1.137},
    "text": {"order": "137", "name": "Ada  O'Hara\nLovelace"},
    "suffix": {"order": "137-b", "ref": "inv_2044"},
    "nested": {"cart": {"order": 137, "items": [7, 42]}},
    "ada": {"email": "ada@example.com", "city": "Gießen", "word": "𠮷田"},
    "others": {"email": "big.ada@example.com", "cc": "ada@example.com.au"},
    "secret": {"password": "hunter2", "url": "ftp://bob:swordfish@host", "fail": "no hunter2"},
    "failed": {"fail": 'Card was "declined",'},
    "cut": {"note": "x" * 52 + " 99991234"},
    "uuid": {"id": ID},
}


@pytest.fixture(scope="module")
def shop():
    shop = build()

    @shop.task
    def pay(fail=None, **arguments):
        if fail:
            raise ValueError(fail.replace("Card", "Visa"))

    with Worker(shop.app) as shop.worker:
        shop.pay, shop.names = pay, {}

        def sent(name, result):
            shop.worker.drain()
            shop.names[failwell.report(result).id] = name

        for name, arguments in CALLS.items():
            sent(name, pay.delay(**arguments))
        sent("key", failwell.start(pay.s(), key="Büro\\users-7"))
        sent("chain", (shop.add.s(500, 55) | shop.echo.s() | shop.crash.si()).delay())
        sent("stamp", pay.s(pin="8642").stamp(tenant="acme", copy="8642", api_key="k3y").delay())
        sent("unsaved", failwell.start(pay.s(iban="DE89", fail="bad DE89"), resumable=False))
        sent("mask", pay.apply_async(kwargs={"card": "4111"}, kwargsrepr="{'card': <hidden>}"))
        yield shop


def found(shop, **wanted):
    return [shop.names[run.id] for run in failwell.runs(app=shop.app, **wanted)][::-1]


@pytest.mark.parametrize(
    ("search", "names"),
    [
        ("order=137", "137 text nested"),
        (" ORDER = 137 ", "137 text nested"),
        ("order=137, currency='eur'", "137"),
        (137, "137 1370 text suffix nested"),
        ("#137", "137 1370 text suffix nested"),
        ("order==137", "137 text nested"),
        ("order: 137?", "137 1370 text suffix nested"),
        ("(order=137).", "137 text nested"),
        ("<ada@example.com>;", "ada"),
        ("13", ""),
        ("137 usd", "1370"),
        ("order=137 usd", ""),
        ("order=137.5", "decimal"),
        ("order=137-B", "suffix"),
        ("2044", "suffix"),
        ("items=42", "nested"),
        ("lovelace", "text"),
        ("o'hara", "text"),
        ('"ada o\'hara"', "text"),
        ('name="ada o\'hara lovelace"', "text"),
        ('"lovelace ada"', ""),
        ("name=ada", ""),
        ("Ada@Example.com", "ada"),
        ("example.com", "ada others"),
        ("GIESSEN", "ada"),
        ("𠮷田", "ada"),
        ("visa declined", "failed"),
        ("9999", ""),
        (UUID(ID), "uuid"),
        ("4455", ""),
        ("BÜRO\\users-7", "key"),
        ("tenant=acme", "stamp"),
        ("value=555 broke", "chain"),
        *((hidden, "") for hidden in ("hunter2", "swordfish", "8642", "k3y", "DE89", "4111")),
        *((ours, "") for ours in ("succeeded", "traceback", "args", "message", "celery")),
        ("%_(.*[x", ""),
    ],
)
def test_whole_words_are_found_in_any_case(shop, search, names):
    assert found(shop, search=search) == names.split()


def test_filters_go_with_a_search_or_without(shop):
    assert found(shop) == [*shop.names.values()]
    assert found(shop, state=" Failed") == ["secret", "failed", "chain", "unsaved"]
    assert found(shop, state=["failed", "unsuccessful"], task=shop.crash) == ["chain"]
    assert found(shop, state="failed, succeeded", search="hunter2 order") == []
    assert found(shop, search="broke", task="echo", since="1h") == ["chain"]
    assert found(shop, search="broke", task="pay") == []
    soon = datetime.now(timezone.utc) + timedelta(hours=1)
    assert found(shop, search="broke", since=soon - timedelta(hours=2)) == ["chain"]
    assert found(shop, search="broke", since=soon) == []


@pytest.mark.parametrize(
    ("wanted", "complaint"),
    [
        ({"search": " "}, "no letter or digit"),
        ({"search": "***"}, "no letter or digit"),
        ({"search": "password=***"}, "Hidden values cannot"),
        ({"search": "a" * 501}, "at most 500"),
        ({"search": ["a"]}, "not list"),
        ({"state": "broken"}, "not a run state"),
        ({"since": "yesterday"}, "not an age"),
    ],
)
def test_bad_input_is_refused_before_the_first_run_is_asked_for(shop, wanted, complaint):
    with pytest.raises(ValueError, match=complaint):
        failwell.runs(app=shop.app, **wanted)
