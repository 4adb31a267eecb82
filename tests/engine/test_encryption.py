"""``failwell_encryption_keys``: what it hides, and what happens where a key is missing."""

import base64
import json
import re
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
from celery import chord, group
from celery.exceptions import ImproperlyConfigured

import failwell
from apps.in_memory import build
from apps.till import Till
from failwell.core.attempts import changed
from failwell.core.message import Message
from failwell.core.payloads import MissingKey, Payloads
from failwell.core.records import HELD, StepState
from failwell.engine.stalls import halting
from failwell.engine.start import deadlines
from failwell.hooks.worker import WorkerStep
from failwell.maintenance import sweeper
from failwell.maintenance.upkeep import Upkeep
from failwell.operate import doctor
from failwell.settings import read
from failwell.store.interface import Change
from failwell.store.redis.pack import Pack
from failwell.testing import Worker
from support import Proxy, wait_for
from support.journals import Place

OLD, NEW = (base64.urlsafe_b64encode(bytes(range(at, at + 32))).decode() for at in (1, 101))
MARKER = "m4rk3r"


def decoded(data):
    """With whatever it holds in base64, at any depth."""
    found = [data]
    for text in re.findall(rb"[A-Za-z0-9+/]{24,}={0,2}", data):
        with suppress(ValueError):
            found.append(decoded(base64.b64decode(text)))
    return b"\n".join(found)


def everything_in(place):
    if place.kind != "redis":
        found = repr(place.contents()).encode()
        return decoded(found)
    client, found = place.redis(), []
    for name in client.scan_iter():
        if (kind := client.type(name)) == b"hash":
            entries = client.hgetall(name)
            chunks = sorted((int(k[2:]), v) for k, v in entries.items() if k.startswith(b"z:"))
            found += [entries, chunks and Pack.decode(b"".join(chunk for _, chunk in chunks))]
        elif kind == b"zset":
            found.append(client.zrange(name, 0, -1))
        else:
            found.append(client.smembers(name) if kind == b"set" else client.get(name))
        found.append(name)
    return decoded(repr(found).encode())


def spooled(lab):
    found = []
    for path in lab.folder.glob("failwell-*/*.json"):
        with suppress(FileNotFoundError):
            found.append(decoded(path.read_bytes()))
    return b"".join(found)


def markers(data):
    return {name.decode() for name in re.findall(MARKER.encode() + rb"-([a-z]+)", data)}


@pytest.mark.worker
@pytest.mark.expects_log("is unreachable", r"book_each.* item", "no errback ran")
@pytest.mark.parametrize(("kind", "keys"), [("redis", []), ("redis", [NEW]), ("postgres", [NEW])])
def test_nothing_unredacted_is_stored_in_the_clear(request, servers, kind, keys):
    """With no keys, it shows that the search would have found each kind of data."""
    settings = {"failwell_encryption_keys": keys}
    with (
        Place(request, kind) as place,
        Proxy(request.getfixturevalue(f"{kind}_server")) as proxy,
        Till(
            *servers("redis"),
            failwell_backend=place.url,
            failwell_namespace=place.namespace,
            **settings,
        ) as lab,
    ):
        lab.worker({"failwell_backend": proxy.through(place.url)}, pool="solo")
        case = lab.case()

        def convert(name, currency="EUR"):
            return case.task("convert", f"{MARKER}-{name}", currency)

        tell = case.task("tell", f"{MARKER}-handler")
        results = [
            workflow.delay()
            for workflow in (
                failwell.on_end(convert("message", "eur"), tell),
                chord([convert("join"), convert("member", "eur")], case.task("book", "EUR")),
                group(convert("result"), convert("member", "eur")),
                case.task("book_each", [f"{MARKER}-checkpoint", f"{MARKER}-item"]),
            )
        ]
        runs = [lab.ended(result) for result in results]
        failwell.start(convert("unsent").set(queue="nobody"), key="order-7", deadline="1h")
        correction = {runs[0].cause.id: {"token": f"{MARKER}-correction"}}
        lab.resume(runs[0].id, arguments=correction)
        lab.ended(runs[0].id)
        assert case.wait("tell")[0]["name"] == f"{MARKER}-handler"
        kinds = {
            "correction",
            "handler",
            "join",
            "member",
            "result",
            "checkpoint",
            "item",
            "unsent",
        }
        assert markers(everything_in(place)) == (set() if keys else kinds)
        place.store.pack(0, 99)
        assert markers(everything_in(place)) == (set() if keys else kinds)

        proxy.cut()
        late = convert("spool", "eur").delay()
        wait_for(lambda: b'"Close"' in spooled(lab) and late.id.encode() in spooled(lab))
        assert markers(spooled(lab)) == (set() if keys else {"spool"})
        proxy.heal()

        assert lab.resume(lab.ended(late).id, done={late.id: 7}).get(timeout=30) == 7
        value = lab.resume(runs[1].id, done={runs[1].cause.id: 1}).get(timeout=30)
        assert value == [f"{MARKER}-join", 1]
        case.mend()
        lab.resume(runs[3].id)
        assert (lab.ended(runs[3].id).state, len(case.events("item"))) == ("succeeded", 3)


def test_every_kind_of_payload_is_encrypted_and_needs_its_key():
    backend = SimpleNamespace(serializer="json", content_type="application/json")
    value = {MARKER: [1]}
    message = Message(value, {}, "", "", "application/json", "utf-8", MARKER.encode())
    calls = {
        "message": ([message], []),
        "retry": ([[value], "json"], []),
        "call": ([value, [1], "json"], []),
        "corrections": ([[[None, "name", None, value]]], []),
        **dict.fromkeys(("value", "handler"), ([value, "json"], [])),
        **dict.fromkeys(("ending", "checkpoints"), ([value], [])),
        **dict.fromkeys(("join", "results"), ([value, backend], [backend])),
    }
    assert {name for name in vars(Payloads) if name.startswith("encode_")} == {
        f"encode_{name}" for name in calls
    }
    plain, old, both, new = (
        Payloads({"application/json"}, keys) for keys in ([], [OLD], [NEW, OLD], [NEW])
    )
    for name, (given, more) in calls.items():

        def passes(writer, reader):
            data = getattr(writer, f"encode_{name}")(*given)  # noqa: B023
            clear = MARKER.encode() in decoded(data if isinstance(data, bytes) else data.encode())
            assert clear == (writer is plain)
            read = getattr(reader, f"decode_{name}")(data, *more)  # noqa: B023
            return (read[0] if name == "call" else read) == given[0]  # noqa: B023

        assert [passes(plain, both), passes(old, both), passes(both, new)] == [True] * 3
        for reader in (plain, new):
            with pytest.raises(MissingKey, match="failwell_encryption_keys"):
                passes(old, reader)


@pytest.fixture
def shop():
    shop = build(failwell_encryption_keys=[OLD])
    shop.use = lambda *keys: shop.app.conf.update(failwell_encryption_keys=keys)
    shop.context = shop.app.failwell_context
    with Worker(shop.app) as shop.worker:
        yield shop


def stored(shop, result):
    store = shop.context.store
    record = store.load(failwell.report(result).id)
    return record.step_states, record.fields, store.blobs(record.head.id, list(record.blobs))


def failed(shop):
    shop.worker.fail(shop.add)
    result = (shop.add.s(1, 2) | shop.echo.s()).delay()
    shop.worker.drain()
    return result


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["none", "another"])
def test_a_missing_key_refuses_the_resume_and_loses_nothing(shop, keys):
    result = failed(shop)
    before = stored(shop, result)
    shop.use(*keys)
    with pytest.raises(failwell.CannotResume, match="failwell_encryption_keys"):
        failwell.resume(result)
    assert (stored(shop, result), result.state) == (before, "FAILURE")
    shop.use(NEW, OLD)
    assert failwell.resume(result).get() == 3


def test_damage_is_not_taken_for_a_missing_key(shop):
    result = failed(shop)
    blobs = {name: blob[:-9] for name, blob in stored(shop, result)[2].items()}
    shop.context.store.update(failwell.report(result).id, Change(blobs=blobs))
    with pytest.raises(failwell.CannotResume, match="damaged"):
        failwell.resume(result)


def test_a_job_waits_for_a_worker_with_the_key(shop, caplog):
    result, store = failed(shop), shop.context.store
    record = store.load(failwell.report(result).id)
    [(name, attempt)] = record.attempts.items()
    deferred = Change(
        state="running",
        step_states={attempt.step_key: StepState(0, HELD, "gone.0")},
        fields={name: changed(attempt, state="running", error=None, deferred="value").dump()},
        blobs={f"v:{attempt.step_key}": shop.context.payloads.encode_value(5, "json")},
    )
    store.update(record.head.id, deferred, record.version)
    before = stored(shop, result)
    shop.use()
    Upkeep(shop.context).run(trusted=lambda: True)
    assert stored(shop, result) == before
    assert "failwell_encryption_keys" in caplog.text
    shop.use(OLD)
    Upkeep(shop.context).run(trusted=lambda: True)
    shop.worker.drain()
    assert shop.seen == [5]


def test_a_handler_waits_for_a_worker_with_the_key(shop, caplog):
    result = failwell.on_end(shop.add.s(1) | shop.add.s(2), shop.echo.s()).delay()
    shop.worker.step()
    shop.use()
    shop.worker.drain()
    assert (result.get(), shop.seen) == (3, [])
    assert "failwell_encryption_keys" in caplog.text
    store = shop.context.store
    for keys in ((), (OLD,), (OLD,)):
        shop.use(*keys)
        sweeper.sweep(shop.context, store, store.load(failwell.report(result).id).head, True)
        shop.worker.drain()
        assert [summary["state"] for summary in shop.seen] == ["succeeded"] * len(keys)


def test_a_worker_without_the_key_does_not_repeat_the_items_that_are_done(shop):
    @shop.task
    def sync():
        for item in failwell.each("ab", checkpoint=True, max_failures=0):
            with item as name:
                shop.seen.append(name)
                assert len(shop.seen) != 2

    result = sync.delay()
    shop.worker.drain()
    failwell.resume(result)
    shop.use()
    shop.worker.drain()
    assert "failwell_encryption_keys" in failwell.report(result).cause.error.message
    shop.use(OLD)
    failwell.resume(result).get()
    assert shop.seen == ["a", "b", "b"]


@pytest.mark.parametrize("decided", [False, True])
def test_a_deadline_waits_for_a_worker_with_the_key(shop, decided):
    context, workflow = shop.context, shop.echo.s(1).on_error(shop.errback.s())
    result = failwell.start(workflow, deadline="1h")
    run = partial(context.store.load, failwell.report(result).id)
    if decided:
        context.store.update(run().head.id, halting.decision(context, run(), ValueError()))
    end = partial(halting.carry_out, from_the_start=True) if decided else deadlines.end
    before = stored(shop, result)
    shop.use()
    with pytest.raises(MissingKey):
        end(context, run())
    assert (stored(shop, result), result.state) == (before, "PENDING")
    shop.use(OLD)
    end(context, run())
    assert (failwell.report(result).state, len(shop.seen)) == ("failed", 1)


def test_a_cancel_needs_no_key(shop):
    result = shop.echo.apply_async([1], countdown=60)
    shop.worker.drain(0)
    shop.use()
    assert failwell.cancel(result)
    shop.worker.drain()
    assert (failwell.report(result).state, shop.seen) == ("cancelled", [])


def test_the_doctor_names_the_workers_that_lack_a_key(shop):
    def lacking(**workers):
        for name, keys in workers.items():
            about = {"name": name, "keys": " ".join(Payloads(set(), keys).fingerprints)}
            shop.context.store.beat(name, json.dumps(about), 60_000)
        found = "".join(one.message for one in doctor.examine(shop.context, 0))
        return re.findall(r"encrypt with: (.*?)\.", found)

    shop.app.conf.worker_enable_remote_control = False
    shop.context.store.beat(shop.context.worker.id, "{}", 0)
    assert lacking(a=[OLD], b=[OLD, NEW]) == []
    assert lacking(c=[NEW, OLD], d=[]) == ["a, d, this process"]


def keys_from(value):
    return read(build(failwell_encryption_keys=value).app.conf, "encryption_keys")


def test_keys_as_people_give_them():
    standard = NEW.replace("-", "+").replace("_", "/").rstrip("=")
    for form in ([NEW.encode(), f" {OLD}\n"], f"{NEW}, {OLD}", f"'{standard}' {OLD}".encode()):
        assert keys_from(form) == (NEW, OLD)


@pytest.mark.parametrize("bad", [None, "", "hunter2", NEW[:-2], NEW + "A", NEW[:-5] + "é" * 4])
def test_a_bad_key_stops_a_worker_at_its_start_and_is_not_shown(bad):
    app = build(failwell_encryption_keys=[OLD, bad]).app
    with pytest.raises(ImproperlyConfigured, match=r"_encryption_keys .* entry 2") as caught:
        WorkerStep(SimpleNamespace(app=app, pool_cls=object))
    assert not any(text in str(caught.value) for text in (OLD, NEW[:9], "hunter2"))


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ImproperlyConfigured, match=r"failwell\[encryption\]"):
        keys_from(NEW)
