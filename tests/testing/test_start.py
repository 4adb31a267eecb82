"""``start``, in the test worker."""

import enum
import time
import uuid
from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, group, signals
from celery.result import GroupResult
from kombu.exceptions import EncodeError

import failwell
from apps.in_memory import build
from failwell import points
from failwell.context import AppContext
from failwell.engine import finding
from failwell.engine.sending import sending_as
from failwell.engine.start import deadlines, unsent
from failwell.engine.start.starter import Starter
from failwell.maintenance import sweeper
from failwell.retention import eviction, keys, pruner
from failwell.testing import Worker

pytestmark = pytest.mark.worker

SHAPES = {
    "task": (lambda s: s.add.s(1, 2), 3),
    "chain": (lambda s: s.add.s(1) | s.add.s(2) | s.add.s(3), 6),
    "group": (lambda s: group(s.add.s(n) for n in range(3)), [0, 1, 2]),
    "chord": (lambda s: chord([s.add.s(1), s.add.s(2)], s.echo.s()), [1, 2]),
    "chain to a group": (lambda s: s.add.s(1) | group(s.add.s(1), s.add.s(2)), [2, 3]),
    "group of chains": (lambda s: group(s.add.s(n) | s.add.s(1) for n in (1, 2)), [2, 3]),
    "three groups": (
        lambda s: chain(group(s.add.si(n), s.add.si(n + 1)) for n in range(3)),
        [2, 3],
    ),
    "chunks": (lambda s: s.add.chunks([(1, 1), (2, 2), (3, 3)], 2), [[2, 4], [6]]),
    "empty header": (lambda s: chord([], s.echo.s()), []),
}


def prune(shop):
    shop.app.conf.update(failwell_keep_succeeded=0)
    context = AppContext.of(shop.app)
    pruner.prune(context, context.store)


def stored(shop):
    """Every run's fields and blobs, as text."""
    store = AppContext.of(shop.app).store
    runs = [store.load(head.id) for head in store.tagged(["all"])]
    return str([(run.head, run.fields, store.blobs(run.head.id, [*run.blobs])) for run in runs])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_key_starts_a_workflow_once_even_after_pruning(shop, worker, shape):
    make, value = SHAPES[shape]
    first = failwell.start(make(shop), key="order-1")
    run = failwell.report("order-1")
    assert (run.state, run.key, run.gaps) == ("running", "order-1", False)
    assert {step.state for step in run.steps} == {"pending"}
    assert failwell.report(first).id == run.id
    assert failwell.start(make(shop), key="order-1").as_tuple() == first.as_tuple()
    assert first.get() == value
    ended, ran = failwell.report("order-1"), worker.ran
    assert [step.id for step in ended.steps] == [step.id for step in run.steps]
    assert (ended.state, ended.gaps, len(ran)) == ("succeeded", False, len(run.steps))
    prune(shop)
    with pytest.raises(failwell.UnknownRun):
        failwell.report("order-1")
    again = failwell.start(make(shop), key="order-1")
    assert (type(again), again.as_tuple(), again.get()) == (type(first), first.as_tuple(), value)
    assert worker.ran == ran


def test_the_result_of_a_long_chain_is_kept_whole(shop, worker):
    first = failwell.start(chain(shop.add.s(1) for _ in range(1200)), key="long")
    again, ids = failwell.start(shop.add.s(), key="long"), []
    while first:
        ids.append(first.id == again.id)
        first, again = first.parent, again.parent
    assert ids == [True] * 1200


def test_a_result_that_is_ignored_is_not_waited_for(shop, worker):
    for _ in range(2):
        assert failwell.start(shop.echo.s(1).set(ignore_result=True), key="k").get() is None


@pytest.mark.parametrize(
    "settings",
    [
        {"task_protocol": 1},
        {"task_serializer": "pickle", "accept_content": ["pickle", "json"]},
        {"task_serializer": "msgpack", "accept_content": ["msgpack", "json"]},
        {"task_compression": "gzip", "task_default_exchange_type": "topic"},
    ],
    ids=str,
)
def test_the_first_write_has_the_message_as_it_is_sent(settings):
    shop = build(**settings)
    with Worker(shop.app):
        result = failwell.start(shop.add.s(1).set(priority=3, tenant="a") | shop.add.s(2), key="k")
        run = finding.require(AppContext.of(shop.app), "k")
        assert (run.version, len(failwell.report("k").steps), result.get()) == (1, 2, 3)
        assert failwell.report("k").state == "succeeded"


def test_an_empty_group_has_succeeded(shop, worker):
    assert isinstance(failwell.start(group(app=shop.app), key="none"), GroupResult)
    assert failwell.report("none").state == "succeeded"


def test_the_report_has_the_first_arguments_at_once(shop, worker):
    assert failwell.report(failwell.start(shop.echo.s(137))).steps[0].arguments == "value=137"


def test_a_search_has_the_first_stamps_at_once(shop, worker):
    failwell.start(shop.echo.s(1).stamp(customer="ada"), key="k")
    assert [run.key for run in failwell.runs(search="customer=ada")] == ["k"]


@pytest.mark.parametrize("pruned", [False, True])
def test_a_key_is_free_again_after_unique_for(shop, worker, pruned):
    first = failwell.start(shop.echo.s(1), key="k", unique_for="10ms")
    time.sleep(0.02)
    assert failwell.start(shop.echo.s(2), key="k").id == first.id
    worker.drain()
    time.sleep(0.02)
    if pruned:
        prune(shop)
        assert AppContext.of(shop.app).store.memo(keys.MEMO, keys.name_of("k")) == ""
    second = failwell.start(shop.echo.s(3), key="k")
    assert (second.get(), shop.seen) == (3, [1, 3])
    assert failwell.report("k").steps[0].id == second.id


def test_a_hold_goes_when_it_is_over(shop, worker):
    store = AppContext.of(shop.app).store
    failwell.start(shop.echo.s(1), key="k", unique_for="300ms").get()
    prune(shop)
    assert keys.run_of(store, "k")
    time.sleep(0.3)
    prune(shop)
    assert keys.run_of(store, "k") is None


def test_a_record_that_has_vanished_frees_no_key(shop, worker):
    first = failwell.start(shop.echo.s(1), key="k")
    AppContext.of(shop.app).store.drop(failwell.report(first).id)
    assert failwell.start(shop.echo.s(2), key="k").get() == 1
    assert shop.seen == [1]


def test_a_resume_is_refused_while_another_run_has_the_key(shop, worker):
    worker.fail(shop.echo)
    first = failwell.start(shop.echo.s(1), key="k", unique_for=0)
    worker.drain()
    second = failwell.start(shop.echo.s(2), key="k", unique_for=0)
    with pytest.raises(failwell.CannotResume, match=f"{failwell.report(second).id} has its key"):
        failwell.resume(first)
    worker.drain()
    failwell.resume(first)
    assert failwell.start(shop.echo.s(3), key="k").id == first.id
    worker.drain()
    assert shop.seen == [2, 1]


def test_an_old_failure_is_not_resumed_once_its_order_has_been_sent_again(shop, worker):
    worker.fail(shop.echo)
    first = failwell.start(shop.echo.s(1), key="k", unique_for=0)
    worker.drain()
    second = failwell.start(shop.echo.s(2), key="k")
    worker.drain()
    later = failwell.report(second).id
    for how in ("has succeeded", "is no longer in the journal"):
        with pytest.raises(failwell.CannotResume, match=f"{later} has its key, k, and {how}"):
            failwell.resume(first)
        prune(shop)
    assert (failwell.start(shop.echo.s(3), key="k").get(), shop.seen) == (2, [2])


def test_keys_as_people_give_them(shop, worker):
    named = enum.Enum("Named", {"ORDER": "Größe 7/a"}, type=str)
    for key, typed in [(137, " 137\n"), (one := uuid.uuid4(), one), (named.ORDER, "'Größe 7/a'")]:
        result = failwell.start(shop.echo.s(1), key=key)
        assert failwell.report(typed).id == failwell.report(result).id
    assert len({failwell.start(shop.echo.s(1), key=key).id for key in ("a", " a ", "A")}) == 2
    assert failwell.cancel("a") is True
    assert failwell.report("A").state == "running"


def test_an_id_outranks_a_key(shop, worker):
    first = failwell.start(shop.echo.s(1))
    failwell.start(shop.echo.s(2), key=first.id)
    assert failwell.report(first.id).key is None


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"key": " "}, ValueError, "key is empty"),
        ({"key": "k" * 201}, ValueError, "may have 200"),
        ({"key": "a\nb"}, ValueError, "cannot be printed"),
        ({"key": "\ud800"}, ValueError, "cannot be printed"),
        ({"key": True}, TypeError, "type bool"),
        ({"key": ("order", 1)}, TypeError, "type tuple"),
        ({"unique_for": "soon"}, ValueError, "unique_for is 'soon'. Pass .* '7d'"),
        ({"unique_for": None}, ValueError, "unique_for is None"),
        ({"unique_for": "1" * 10**6}, ValueError, r"unique_for is '1{,60}\D"),
        ({"deadline": 0}, ValueError, "no step could start"),
        ({"deadline": -timedelta(1)}, ValueError, "deadline is"),
        ({"deadline": float("nan")}, ValueError, "deadline is nan"),
        ({"deadline": datetime.now(timezone.utc)}, ValueError, "deadline is datetime"),
        ({"deadline": 1.9e9}, ValueError, "not a moment"),
        ({"resumable": "false"}, TypeError, "True or False"),
        ({"app": build().app}, ValueError, "another app"),
    ],
)
def test_bad_input_is_refused(shop, worker, options, error, text):
    with pytest.raises(error, match=text):
        failwell.start(shop.echo.s(1), **options)
    assert worker.step() is None


def test_a_workflow_that_cannot_be_sent_takes_no_key(shop, worker):
    with pytest.raises(TypeError, match=r"such as task\.s\(\)"):
        failwell.start(shop.echo, key="k")
    with pytest.raises(ValueError, match="empty chain"):
        failwell.start(chain(app=shop.app), key="k")
    putting_off = type("Later", (shop.app.Task,), {"apply_async": lambda *_, **__: None})
    with pytest.raises(ValueError, match="puts off sending"):
        failwell.start(shop.task(lambda: 1, base=putting_off).s(), key="k")
    with pytest.raises(TypeError, match="argument"):
        failwell.start(shop.echo.s(), key="k")
    with pytest.raises(EncodeError):
        failwell.start(group(shop.echo.s(1), shop.echo.s(object())), key="k")
    assert (failwell.start(shop.echo.s(2), key="k").get(), shop.seen) == (2, [2])


def test_a_start_is_not_given_a_run_that_is_withdrawn_as_it_looks(shop, worker, monkeypatch):
    def refuse(starter):
        raise ConnectionError

    waiting, kind = [], type(AppContext.of(shop.app).store)
    with monkeypatch.context() as patch:
        patch.setattr(Starter, "publish", refuse)
        patch.setattr(unsent, "settle", waiting.append)
        with pytest.raises(ConnectionError):
            failwell.start(shop.echo.s(1), key="k")

    def load_once_withdrawn(store, run, load=kind.load):
        if waiting:
            unsent.settle(waiting.pop())
        return load(store, run)

    monkeypatch.setattr(eviction, "give_up", lambda *_: False)  # Its record has yet to go.
    monkeypatch.setattr(kind, "load", load_once_withdrawn)
    result = failwell.start(shop.echo.s(2), key="k")
    worker.drain()
    assert (waiting, shop.seen, result.state) == ([], [2], "SUCCESS")


def test_a_task_starts_a_run_of_its_own(shop, worker):
    task = shop.task(lambda: [failwell.start(shop.echo.s(1), key="k").id for _ in range(2)])
    outer = task.delay()
    inner, again = outer.get()
    assert (inner, shop.seen, [child.id for child in outer.children]) == (again, [1], [inner])
    assert failwell.report("k").parent == failwell.report(outer).id


def test_on_end_is_told(shop, worker):
    failwell.start(failwell.on_end(shop.add.s(1), shop.echo.s())).get()
    assert [summary["state"] for summary in shop.seen] == ["succeeded"]


def test_signals_fire_only_for_what_is_sent_and_their_changes_are_saved(shop, worker):
    calls = []

    def mark(headers, **_):
        calls.append(headers["id"])
        headers.update(trace="span-7", argsrepr="(hidden)")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(signals.before_task_publish, "receivers", [])
        signals.before_task_publish.connect(mark)
        first, _ = (failwell.start(shop.echo.s("card"), key="k") for _ in range(2))
        signals.before_task_publish.disconnect(mark)
    assert calls == [first.id]
    assert "span-7" in stored(shop)
    assert failwell.report("k").steps[0].arguments == "(hidden)"


def test_a_run_that_is_not_resumable_leaves_no_arguments(shop, worker):
    def workflow(secret):
        header = group(shop.echo.s(), shop.echo.si(f"{secret}-2") | refuse.s())
        return shop.echo.s(secret) | header | shop.add.s().on_error(shop.errback.s())

    @shop.task
    def refuse(value):
        raise ValueError(f"{value} is no good")

    failwell.start(workflow("card-xyz"), key="private", resumable=False)
    while True:
        assert "card-" not in stored(shop)
        if not worker.step():
            break
    assert "card-" not in stored(shop)
    assert (failwell.report("private").state, worker.ran.count("errback")) == ("failed", 1)
    with pytest.raises(failwell.CannotResume, match="started with resumable=False"):
        failwell.resume("private")
    failwell.start(workflow("card-abc"))
    worker.drain()
    assert "card-abc" in stored(shop)
    with pytest.raises(ValueError, match="no arguments of its own"):
        failwell.start(failwell.on_end(shop.add.s(), shop.add.s(1)), resumable=False)


def test_nor_does_it_leave_its_results_or_the_arguments_of_its_errback(shop, worker):
    members = group(shop.echo.s("card-1"), shop.crash.s().on_error(shop.echo.si("card-2")))
    failwell.start(members, resumable=False)
    while worker.step():
        assert "card-" not in stored(shop)
    assert shop.seen == ["card-1", "card-2"]


def waiting(shop, shape):
    def slow():
        return shop.add.si(1).set(countdown=100)

    quick = shop.add.si
    return {
        "task": (slow(), 1),
        "chain": (quick(2) | slow() | quick(3), 3),
        "chord": (chord([quick(2), slow(), slow()], quick(3)), 3),
        "nested": (chord([quick(2) | slow(), chord([slow(), quick(2)], quick(2))], quick(3)), 3),
    }[shape]


@pytest.mark.expects_log("passed its deadline")
@pytest.mark.parametrize("shape", ["task", "chain", "chord", "nested"])
def test_a_run_fails_at_its_deadline(shop, worker, shape):
    workflow, value = waiting(shop, shape)
    result = failwell.start(workflow.on_error(shop.errback.s()), deadline="1m")
    worker.drain(59)
    ran = worker.ran
    assert failwell.report(result).state == "running"
    worker.drain(2)
    run = failwell.report(result)
    assert (run.state, run.cause.error.type) == ("failed", "DeadlineExceeded")
    assert (worker.ran, [*map(type, shop.seen)]) == ([*ran, "errback"], [failwell.DeadlineExceeded])
    assert type(result.result) is failwell.DeadlineExceeded
    resumed = failwell.resume(result)
    assert (resumed.get(), worker.ran.count("errback")) == (value, 1)


@pytest.mark.expects_log("passed its deadline")
def test_a_resume_has_the_whole_time_again_and_no_more(shop, worker):
    naps = chain(shop.echo.si(value).set(countdown=40) for value in range(9))
    result = failwell.start(naps, deadline="1m")
    for seen in ([0], [0, 1, 2], [0, 1, 2, 3]):
        worker.drain(61)
        assert (failwell.report(result).state, shop.seen) == ("failed", seen)
        failwell.resume(result)


@pytest.mark.expects_log("passed its deadline")
def test_a_step_that_is_taken_after_the_deadline_does_not_start(shop, worker):
    members = chord([shop.echo.s(n) for n in range(3)], shop.echo.s())
    result = failwell.start(members.on_error(shop.errback.s()), deadline="10ms")
    time.sleep(0.02)
    with pytest.raises(failwell.DeadlineExceeded):
        result.get()
    assert (failwell.report(result).state, worker.ran) == ("failed", ["errback"])


@pytest.mark.expects_log("passed its deadline")
def test_the_errback_runs_though_a_worker_ends_the_last_step_first(shop, worker):
    context, seen = AppContext.of(shop.app), []
    result = failwell.start(shop.echo.s(1).on_error(shop.errback.s()), deadline="1h")
    points.arm(
        "after halting",
        lambda: (
            worker.drain(1),
            seen.append(finding.view(context, finding.find(context.store, result))),
        ),
    )
    try:
        deadlines.end(context, finding.require(context, result))
    finally:
        points.disarm("after halting")
    assert (seen[0].state, seen[0].steps[0].state) == ("running", "failed")
    assert (failwell.report(result).state, worker.ran) == ("failed", ["errback"])


@pytest.mark.expects_log("passed its deadline", "finished late")
@pytest.mark.parametrize(("then", "runs"), [("returns", 1), ("raises", 2), ("retries", 2)])
def test_a_step_that_the_deadline_takes_runs_again_only_if_it_had_no_value(
    shop, worker, then, runs
):
    context = AppContext.of(shop.app)

    @shop.task(bind=True)
    def charge(self):
        if worker.ran == ["charge"]:
            with sending_as(None):
                deadlines.end(context, finding.find(context.store, "k"))
            if then != "returns":
                raise self.retry(countdown=0) if then == "retries" else ValueError()
        return "receipt"

    workflow = (charge.s() | shop.echo.s()).on_error(shop.errback.s())
    failwell.start(workflow, key="k", deadline="1900ms")
    worker.drain()
    assert (failwell.report("k").state, worker.ran) == ("failed", ["charge", "errback"])
    assert (failwell.resume("k").get(), worker.ran.count("charge")) == ("receipt", runs)


@pytest.fixture
def rows(shop):
    """A loop whose row 2 is bad until ``shop.mended``. It calls ``shop.midway`` for each row."""
    shop.mended, shop.midway = False, lambda: None

    @shop.task
    def rows():
        for item in failwell.each(range(4), checkpoint=True):
            with item as row:
                with sending_as(None):
                    shop.midway()
                assert row != 2 or shop.mended
                shop.seen.append(row)
        return "all"

    return (rows.s() | shop.echo.s()).on_error(shop.errback.s())


def pass_the_deadline(shop):
    context = AppContext.of(shop.app)
    deadlines.end(context, finding.find(context.store, "k"))


def left_over(key):
    run = failwell.report(key)
    return run.state, [item.key for item in run.steps[0].failed_items]


@pytest.mark.expects_log("passed its deadline", "finished late", r" items?[: ]")
def test_a_loop_that_runs_past_the_deadline_keeps_its_failed_items(shop, worker, rows):
    shop.midway = lambda: pass_the_deadline(shop)
    failwell.start(rows, key="k", deadline="1900ms")
    worker.drain()
    shop.mended, shop.midway = True, lambda: None
    assert (failwell.resume("k").get(), left_over("k")) == ("all", ("partial", ["2"]))
    failwell.resume("k")
    worker.drain()
    assert left_over("k") == ("succeeded", [])
    assert [one for one in shop.seen if not isinstance(one, Exception)] == [0, 1, 3, "all", 2]


@pytest.mark.expects_log(r" items?[: ]")
def test_a_result_that_is_given_by_hand_covers_the_failed_items(shop, worker):
    @shop.task
    def rows():
        for item in failwell.each([1]):
            with item:
                raise ValueError

    result = failwell.start(rows.s(), key="k")
    worker.drain()
    failwell.resume("k", done={result.id: "by hand"})
    assert left_over("k") == ("succeeded", [])


@pytest.mark.expects_log("passed its deadline", "finished late", r" items?[: ]")
@pytest.mark.parametrize("cut", ["queued", "running", "cancelled", "swept"])
def test_a_redo_that_is_cut_short_stays_partial_and_calls_no_errback(shop, worker, rows, cut):
    context = AppContext.of(shop.app)
    failwell.start(rows, key="k", deadline="1900ms")
    worker.drain()
    failwell.resume("k")
    if cut == "running":
        shop.midway = lambda: pass_the_deadline(shop)
    else:
        shop.app.control.purge()
    if cut == "swept":
        # Its stored success is that of its first attempt.
        sweeper._look_for_results(context, context.store, finding.find(context.store, "k"))
    if cut == "cancelled":
        failwell.cancel("k")
    worker.drain()
    assert (left_over("k"), shop.seen) == (("partial", ["2"]), [0, 1, 3, "all"])
    shop.mended, shop.midway = True, lambda: None
    assert (failwell.resume("k").get(), left_over("k")) == ("all", ("succeeded", []))


@pytest.mark.expects_log("passed its deadline", r" items?[: ]")
def test_the_first_result_of_a_lone_loop_does_not_spare_its_redo(shop, worker, rows):
    failwell.start(rows.tasks[0], key="k", deadline="1m")
    worker.drain()
    failwell.resume("k")
    shop.app.control.purge()
    worker.drain()
    assert left_over("k") == ("partial", ["2"])


def test_a_deadline_leaves_a_run_that_has_ended(shop, worker):
    result = failwell.start(shop.echo.s(1).on_error(shop.errback.s()), deadline=timedelta(hours=1))
    assert (result.get(), failwell.report(result).state, worker.ran) == (1, "succeeded", ["echo"])


@pytest.mark.expects_log("Eager mode has no journal")
def test_eager_mode_runs_it_and_says_what_it_ignores(caplog):
    shop = build(task_always_eager=True)
    assert [failwell.start(shop.echo.s(n), key="k").get() for n in (1, 2)] == [1, 2]
    assert "ignores its key" in caplog.text


def test_with_no_journal_only_a_key_is_refused():
    shop = build(result_backend="cache+memory://")
    with pytest.raises(failwell.JournalUnavailable, match="Set failwell_backend"):
        failwell.start(shop.echo.s(1).set(queue=(queue := str(uuid.uuid4()))), key="k")
    failwell.start(group(shop.echo.s(n).set(queue=queue) for n in (1, 2)))
    with shop.app.connection_for_write() as connection:
        assert connection.default_channel.queue_declare(queue).message_count == 2
