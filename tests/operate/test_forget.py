"""Erasing a run, on real workers. Each test looks for its text in all that the servers hold."""

import base64
import re
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import redis
import sqlalchemy as sa
from celery import chain, chord, group

import failwell
from apps.front_ends import Desk
from apps.in_memory import build
from failwell import points
from failwell.context import AppContext
from failwell.core import records
from failwell.maintenance import sweeper
from failwell.operate.batch import record
from failwell.retention import pruner
from failwell.store.interface import Change
from failwell.store.redis.pack import Pack
from failwell.testing import Worker
from support import wait_for
from support.journals import KINDS, Place, claim, close, end, next_millisecond

pytestmark = pytest.mark.worker


@pytest.fixture(scope="module", params=["redis", "postgres", "sqlite"])
def desk(request, servers, tmp_path_factory):
    tmp_path_factory.getbasetemp()  # Or pytest would make it in the desk's folder.
    with Desk(*servers(request.param)) as desk, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(desk.folder))  # The worker's, with its spool.
        desk.journal = AppContext.of(desk.app).journal
        desk.worker()
        yield desk


def _in_redis(url):
    with redis.Redis.from_url(url) as client:
        readers = {
            b"string": lambda key: [client.get(key)],
            b"hash": lambda key: _with_pack(client.hgetall(key)),
            b"zset": lambda key: client.zrange(key, 0, -1),
            b"list": lambda key: client.lrange(key, 0, -1),
            b"set": client.smembers,
            b"none": lambda key: [],
        }
        for key in client.scan_iter():
            yield from ((key, value or b"") for value in (key, *readers[client.type(key)](key)))


def _with_pack(entries):
    def joined(prefix):
        return b"".join(entries.get(b"%s:%d" % (prefix, n), b"") for n in range(len(entries)))

    return [*entries, *entries.values(), joined(b"w"), repr(Pack.decode(joined(b"z"))).encode()]


def _in_sql(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as db:
        for table in sa.inspect(db).get_table_names():
            for row in db.execute(sa.text(f"SELECT * FROM {table}")):
                values = (one if isinstance(one, bytes) else str(one).encode() for one in row)
                yield from ((table.encode(), value) for value in values)


def _decoded(data):
    yield data
    with suppress(zlib.error):
        yield zlib.decompress(data)
    for text in re.findall(rb"[\w+/]{24,}={0,2}", data):
        with suppress(ValueError):
            yield base64.b64decode(text)


def places(desk, *texts):
    """The keys, tables and spooled files that have any of the texts."""
    url = desk.settings["result_backend"].removeprefix("db+")
    stored = [*(_in_redis if url.startswith("redis") else _in_sql)(url)]
    stored += [(b"spool", file.read_bytes()) for file in desk.folder.glob("failwell-*/*")]
    return {
        place.decode()
        for place, data in stored
        if any(text.encode() in one for one in _decoded(data) for text in texts)
    }


def packed(desk):
    desk.store.pack(0, 999)


def test_nothing_is_left_of_a_lone_failure(desk):
    case = desk.case()
    kept = desk.end(case.task("upstream", message="another's order"))
    # The message looks like frames, which packed runs share.
    text = 'ada@lone.org\n  File "/srv/ada@lone.org", line 1, in load\n    ada@lone.org'
    task = case.task("upstream", message=text).set(task_id="for-ada@lone.org")
    task.stamp(customer="ada@lone.org")
    result = failwell.start(task, key="ada@lone.org/1")
    run = desk.ended(result)
    cause = desk.cause_of(run.id)
    assert "ada@lone.org" in desk.causes()[cause]["message"]
    packed(desk)
    assert len(places(desk, "ada@lone.org")) >= 4

    failwell.forget("ada@lone.org/1", app=desk.app)
    assert places(desk, "ada@lone.org") == set()
    assert (desk.causes()[cause]["runs"], desk.causes()[cause]["message"]) == (1, "another's order")
    assert desk.report(kept.id).cause.error.traceback == kept.cause.error.traceback
    assert run.id not in desk.type("runs", "-n", "all").stdout
    for act in (failwell.report, failwell.resume, failwell.forget):
        for id in (run.id, result.id, "ada@lone.org/1"):
            with pytest.raises(failwell.UnknownRun):
                act(id, app=desk.app)
    # The order was sent once, whoever has asked to be forgotten since.
    failwell.start(case.step("again"), key="ada@lone.org/1")
    desk.end(case.step("later"))
    assert case.names("start") == ["later"]


def test_nothing_is_left_in_the_actions_on_many_runs(desk):
    case, ids = desk.case(), ["for-ada@bulk.org", "for-bo@bulk.org"]
    waiting = desk.seen(case.step("w").set(countdown=9000).delay())
    desk.type("cancel", *ids, waiting.id, "--yes", "--unseen")
    for id in ids:
        desk.end(case.step("a").set(task_id=id))
    desk.type("resume", *ids, "--yes", "--set", "nothing=1", code=1)
    failwell.forget(ids[0], app=desk.app)
    assert places(desk, "ada@bulk.org") == set()
    [refusals, _] = [one.reasons for one in record.listed(desk.store)[:2]]
    assert [("erased" in why, ids[1] in why) for *_, why in refusals] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("fault", [None, "exception"])
def test_nothing_is_left_of_a_canvas(desk, fault):
    case = desk.case("Canvas")
    header = [case.step("ada@canvas.org"), case.step("b", fault)]
    workflow = chain(case.step("a"), chord(header, case.step("c")), group(case.steps("de")))
    result = workflow.delay()
    result.save()
    run = desk.ended(result)
    ids = [result.id, *(step.id for step in run.steps), "ada@canvas.org"]
    packed(desk)
    assert places(desk, "ada@canvas.org")
    failwell.forget(result)
    assert places(desk, case.name, *set(ids) - {run.id}) == set()


def test_a_cause_loses_the_message_of_a_run_that_had_left_it(desk):
    case = desk.outage(1, message="for ada@left.org")
    desk.type("dismiss", *case.runs)
    other = desk.outage(1, message="first")
    [run] = desk.more(other, 1, message="for ada@left.org")
    other.mend()
    desk.resume(run)
    assert desk.ended(run).state == "succeeded"
    assert "Erased 2 runs." in desk.type("forget", "--search", "ada@left.org", "-y").stdout
    assert places(desk, "ada@left.org") == set()
    assert desk.causes()[other.cause]["message"] == "first"


def test_late_writes_do_not_bring_it_back(desk):
    case = desk.case()
    run = desk.end(case.step("a", "exception", email="ada@late.org"))
    [step_key] = desk.store.load(run.id).step_states
    data = {"blobs": {"v:a": b"ada@late.org"}, "ids": ["ada@late.org"], "tags": ["task:t"]}
    writes = [
        replace(write(run.id, key, number, **data), record='{"args":"ada@late.org"}')
        for key, number in ((step_key, 0), (step_key, 1), ("never heard of", 0))
        for write in (claim, close)
    ]
    failwell.forget(run.id, app=desk.app)
    # As from another host's spool. A step that the journal never knew is no duplicate.
    assert [desk.store.claim(one).granted for one in writes[::2]] == [False, True, True]
    desk.journal.keep(writes[:2])
    desk.journal.keep(writes[2:])
    assert desk.journal.replay()
    assert not desk.store.update(run.id, Change(blobs={"c:a": b"ada@late.org"}))
    assert places(desk, "ada@late.org") == set()
    assert not [one for one in failwell.runs(app=desk.app) if one.id == run.id]


def test_a_redelivered_copy_does_not_run(desk):
    case = desk.case()
    with desk.app.connection() as connection, connection.SimpleQueue("aside") as aside:
        case.step("a", "exception", "late", email="ada@copy.org").apply_async(queue="aside")
        message = aside.get(timeout=30)
        message.ack()

        def deliver():
            connection.Producer().publish(
                message.body,
                routing_key="celery",
                headers=message.headers,
                content_type=message.content_type,
                content_encoding=message.content_encoding,
            )

        deliver()
        failwell.forget(desk.ended(case.id("a")).id, app=desk.app)
        deliver()
    desk.end(case.step("later"))
    wait_for(lambda: not places(desk, "ada@copy.org"), what="the copy to be dropped")
    assert case.names("start") == ["a", "later"]


def test_a_worker_finishes_an_erasure_that_was_cut_short(desk):
    run = desk.end(desk.case().step("ada@cut.org"))
    points.arm("after erasing", lambda: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            failwell.forget(run.id, app=desk.app)
    finally:
        points.disarm("after erasing")
    assert places(desk, "ada@cut.org")
    with pytest.raises(failwell.UnknownRun):
        desk.resume(run.id)
    desk.store.update(run.id, Change(due=0))
    wait_for(lambda: not places(desk, "ada@cut.org"), what="the rest of the erasure")


def test_the_command_lists_asks_and_refuses_a_running_run(desk):
    case = desk.case()
    ended = desk.end(case.step("a", email="ada@cli.org"))
    other = desk.end(case.step("b", email="big.ada@cli.org"))
    running = case.step("c", gate="go", email="ada@cli.org").delay()
    case.wait_started("c")
    search = ("forget", "--search", "ADA@cli.org")
    listed = desk.type(*search, "--dry-run", code=1).stdout
    assert ended.id in listed
    assert "Would erase 1 run. 1 refused." in listed
    assert "Nothing was changed" in desk.type(*search, input="n\n", code=1).stderr
    assert "Nothing was changed" in desk.type("forget", other.id[:8], code=1).stderr
    assert desk.report(ended.id).state == "succeeded"
    with pytest.raises(failwell.FailwellError, match="is running"):
        failwell.forget(running)
    receipts = desk.json(*search, "--yes", code=1)
    assert [(one["result"], one["id"] == ended.id) for one in receipts] == [
        ("refused", False),
        ("done", True),
    ]
    case.open()
    assert desk.ended(running).state == desk.report(other.id).state == "succeeded"
    assert desk.type("forget", other.id).stdout == "Erased 1 run.\n"
    desk.type("forget", other.id, code=3)
    desk.type("forget", "--search", " ", code=2)
    desk.type("forget", code=2)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    shop = build()
    with Worker(shop.app) as shop.worker:
        shop.context = AppContext.of(shop.app)
        yield shop


def test_only_its_own_writes_leave_the_spool(shop):
    result = shop.echo.delay("ada")
    result.get()
    run, spool = failwell.report(result).id, shop.context.journal.spool
    for one in (run, "another"):
        spool.put([claim(one, blobs={"m:a": b"ada"})])
    failwell.forget(result)
    assert ["another" in file.read_text() for file in spool.files()] == [True]
    assert shop.app.AsyncResult(result.id).state == "PENDING"


@pytest.mark.parametrize(("first", "left"), [("crash", "SUCCESS"), ("add", "PENDING")])
def test_of_an_id_that_was_used_again_only_its_own_result_goes(shop, first, left):
    """This backend, like Redis, never replaces a success."""
    getattr(shop, first).apply_async(task_id="same")
    shop.worker.drain()
    run = failwell.report("same", app=shop.app)
    for _ in range(3):
        next_millisecond(shop.context.store)
    # The test worker dates a result by its message, so the run must be there before that.
    failwell.start(shop.echo.s("second").set(task_id="same"))
    shop.worker.drain()
    failwell.forget(run.id, app=shop.app)
    assert shop.app.AsyncResult("same").state == left


def test_it_waits_for_handlers_and_can_be_repeated_after_an_outage(shop):
    result = shop.echo.delay("ada")
    result.get()
    run, store = failwell.report(result).id, shop.context.store
    store.update(run, Change(fields={records.OUTBOX + "0:succeeded": '{"state":"succeeded"}'}))
    with pytest.raises(failwell.FailwellError, match="on_end"):
        failwell.forget(result)
    store.update(run, Change(fields={records.OUTBOX + "0:succeeded": None}))
    points.arm("after erasing", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failwell.forget(result)
    points.disarm("after erasing")
    failwell.forget(result)
    assert shop.app.AsyncResult(result.id).state == "PENDING"


def test_a_keys_hold_loses_its_chosen_ids_in_the_write_that_erases(shop, monkeypatch):
    failwell.start(shop.echo.s(1).set(task_id="for-ada"), key="k").get()
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(shop.context.store, "swap_memos", lambda swaps: 1 / 0)
        failwell.forget("k")
    again = failwell.start(shop.echo.s(2), key="k")
    assert again.id != "for-ada"
    with pytest.raises(failwell.FailwellError, match="was erased"):
        again.get(timeout=1)
    shop.worker.drain()
    assert shop.seen == [1]


def test_a_run_whose_key_has_gone_to_a_later_one_is_erased_alone(shop):
    first = failwell.start(shop.echo.s(1), key="k", unique_for=0)
    first.get()
    second = failwell.start(shop.echo.s(2), key="k")
    failwell.forget(first)
    assert [run.steps[0].id for run in failwell.runs(search="k")] == [second.id]
    assert failwell.start(shop.echo.s(3), key="k").get() == 2


@contextmanager
def stub_in(request, kind):
    with Place(request, kind) as place:
        app = build(failwell_backend=place.url, failwell_namespace=place.namespace).app
        place.context = AppContext.of(app)
        place.callback(place.context.journal.disconnect)
        end(place.store, "run")
        failwell.forget("run", app=app)
        yield place


@pytest.mark.parametrize("kind", KINDS)
def test_a_stub_is_pruned_once_it_is_old_and_leaves_nothing(request, kind):
    with stub_in(request, kind) as place:
        pruner.prune(place.context, place.store)
        assert place.store.load("run").head.state == records.ERASED
        if kind == "redis":
            place.redis().zadd(f"{place.prefix}tag:state:erased", {"run": 1})
        else:
            place.sql("UPDATE failwell_tags SET at = 1 WHERE space = :space")
        pruner.prune(place.context, place.store)
        assert place.store.tombstoned("run", ["a"])
        place.store.expire_tombstones(2**60, 0)
        place.store.tidy(0)
        assert set(place.leftovers()) <= {"leases"}
        assert kind != "redis" or place.store.usage().bytes == 0


def test_a_stub_that_an_older_worker_has_reopened_is_erased_again(request):
    with stub_in(request, "sqlite") as place:
        place.sql("UPDATE failwell_runs SET state = 'running', updated = 1")
        columns = "failwell_entries (space, run, name, value)"
        place.sql(f"INSERT INTO {columns} VALUES (:space, 'run', :name, 'ada')", name="a:b:0")
        for _ in range(2):
            [head] = place.store.heads(["run"])
            sweeper.sweep(place.context, place.store, head, trusted=True)
        assert "ada" not in str(place.contents())
        assert place.store.load("run").fields == {records.ERASED: "{}"}


def test_a_step_that_a_stub_does_not_know_still_stores_its_result(request):
    with stub_in(request, "redis") as place:
        assert place.store.claim(claim(step_key="new")).granted
        assert place.store.close_with_result(close(step_key="new"), (b"result", b"1", 60)) is False
        assert place.redis().get("result") == b"1"
        assert [*place.store.load("run").step_states] == ["a"]
