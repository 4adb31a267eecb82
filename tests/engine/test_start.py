"""``start`` on real servers: races, deaths and outages. tests/testing has the rest."""

import multiprocessing
import os
from contextlib import contextmanager, nullcontext
from itertools import count, takewhile

import pytest
import redis
from celery import chain, chord, group
from kombu.exceptions import OperationalError

import failwell
from apps.front_ends import Desk
from failwell import points
from failwell.context import AppContext
from failwell.core import records
from failwell.engine import jobs
from failwell.engine.stalls.judging import Judge
from failwell.engine.stalls.queues import Lookout
from failwell.maintenance import job_runner
from failwell.maintenance.complaints import Complaints
from failwell.retention import eviction, keys
from failwell.retention.tombstones import TombstoneMaker
from failwell.store import guard
from failwell.store.interface import Change
from support import Proxy, wait_for
from support.journals import HOUR, in_processes, in_threads

pytestmark = pytest.mark.worker

QUICK = {"failwell_lease": "2s", "failwell_stalled_after": "2s"}
#: A publish gives up at once, and waits only briefly for a reply.
IMPATIENT = {
    "task_publish_retry": False,
    "broker_transport_options": {"socket_timeout": 0.3, "max_retries": 0},
}


@pytest.fixture(scope="module", params=["redis", "postgres"])
def lab(request, servers):
    with Desk(*servers(request.param), **QUICK) as lab:
        lab.kind, lab.main = request.param, lab.worker(concurrency=4)
        yield lab


on_redis = pytest.mark.parametrize("lab", ["redis"], indirect=True)


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server) as proxy:
        yield proxy


def behind(proxy, lab, *names):
    """A case of a process that reaches these servers through the proxy."""
    case = lab.case()
    urls = {
        name: proxy.through(lab.settings.get(name) or lab.settings["result_backend"])
        for name in names
    }
    case.app = lab.new_app(**urls, **IMPATIENT)
    failwell.start(case.step("warm"), key=case.id("warm")).get(timeout=30)
    lab.ended(case.id("warm"))
    return case


@contextmanager
def once_at(point, fault, after=0):
    times = count()
    points.arm(point, lambda: next(times) == after and fault())
    try:
        yield
    finally:
        points.disarm(point)


def waiting_in(lab, queue):
    with lab.app.connection_for_write() as connection:
        return connection.default_channel.queue_declare(queue).message_count


def work_off(case):
    """Has the worker take the queue that is named after the case, up to its last message."""
    last = case.lab.app.signature("lab.add", (1, 1), queue=case.name).delay()
    case.lab.app.control.add_consumer(case.name)
    assert last.get(timeout=30) == 2


def let_an_hour_pass(case):
    store = case.lab.store
    run = store.load(keys.run_of(store, case.name))
    started = run.get(records.STARTED) | {"since": run.now - HOUR}
    job = jobs.timed(jobs.Job(run.head.id, "deadline", "backdated"), 0)
    store.update(run.head.id, Change(fields={records.STARTED: records.dump(started)}, memos=[job]))


def order(case, shape="task", **options):
    def step(name):
        return case.task("step", name=name).set(**options)

    return step("a") if shape == "task" else chord([step("a"), step("b")], step("c"))


@pytest.mark.parametrize(("shape", "ran"), [("task", "a"), ("chord", "abc")])
@pytest.mark.parametrize("lab", ["redis", "postgres", "sqlite"], indirect=True)
def test_of_processes_that_start_one_key_together_one_sends(lab, shape, ran):
    cases = [lab.case() for _ in range(5)]

    def start_all(_):
        app = lab.new_app()
        for case in cases:
            case.app = app
        return [failwell.start(order(case, shape), key=case.name).as_tuple() for case in cases]

    first, *others = in_processes(start_all, 3)
    assert others == [first, first]
    for case in cases:
        assert (lab.ended(case.name).state, case.names("start")) == ("succeeded", [*ran])


def test_a_key_outlives_its_run_and_gives_the_first_value(lab):
    case, context = lab.case(), AppContext.of(lab.app)
    failwell.start(order(case, "chord"), key=case.name)
    assert lab.ended(case.name).state == "succeeded"
    eviction.trim(lab.store, eviction.SUCCEEDED, 0, None, TombstoneMaker(context))
    assert keys.Hold.load(lab.store.memo(keys.MEMO, keys.name_of(case.name))).until
    again = failwell.start(order(case, "chord"), key=case.name)
    assert (again.get(timeout=30), again.parent.get(timeout=30)) == (
        "c([a(), b()])",
        ["a()", "b()"],
    )
    assert case.names("start") == [*"abc"]


def test_of_a_resume_and_a_start_at_one_moment_one_goes(lab):
    for _ in range(4):
        case = lab.case()
        first = failwell.start(case.step("X", "exception"), key=case.name, unique_for=0)
        assert lab.ended(first).state == "failed"
        # Both runs would stay running.
        lab.app.control.cancel_consumer("celery", reply=True, limit=1)

        def act(number, case=case, first=first):
            if number:
                return failwell.start(order(case), key=case.name).id != first.id
            try:
                return bool(lab.resume(first.id))
            except failwell.CannotResume:
                return False

        try:
            assert sum(in_threads(act, 2)) == 1
        finally:
            lab.app.control.add_consumer("celery")


@on_redis
@pytest.mark.parametrize("shape", [chain, group])
def test_it_takes_one_round_trip_more(lab, redis_server, shape):
    case = lab.case()
    case.app = lab.new_app(failwell_backend=(url := redis_server.fresh()))
    AppContext.of(case.app).store.beat("worker", "{}", 60_000)
    for name in ("a", "b"):
        steps = case.steps([name, name * 2])
        sent = shape([one.set(queue=case.name, compression="gzip") for one in steps])
        with redis.Redis.from_url(url) as client, client.monitor() as monitor:
            client.ping()
            failwell.start(sent, key=name, deadline="1h")
            client.echo("over")
            calls = takewhile(lambda call: "over" not in call["command"], monitor.listen())
            ours = [one for one in calls if one["db"] == client.get_connection_kwargs()["db"]]
    sent = [one["command"].split()[0] for one in ours if one["client_type"] != "lua"]
    assert sent[sent.index("PING") + 1 :] == ["EVALSHA"]


@on_redis
def test_the_command_line_and_the_dashboard_take_a_key(lab):
    key = "Order 7/<b>"
    run = lab.ended(failwell.start(lab.case().step("X", "exception"), key=key))
    assert (lab.json("show", key)["id"], lab.json("show", key)["key"]) == (run.id, key)
    page = lab.client().get("/search", query_string={"id": key}, follow_redirects=True)
    assert run.id in page.text
    lab.type("resume", key, "--no-wait")
    assert lab.ended(key).resumes == 1


@on_redis
def test_a_key_that_finds_no_run_is_not_taken_for_the_start_of_another_runs_id(lab):
    case = lab.case()
    for task_id in ("7654321f-0b", "invoice-123"):
        other = lab.ended(case.step("X", "exception").set(task_id=task_id).delay())
    failwell.forget(lab.ended(failwell.start(order(case), key="invoice-12")), app=lab.app)
    for key in (76543, "invoice-12"):
        assert "nor with that key" in lab.type("resume", key, code=3).stderr
    assert lab.json("show", "7654321f")["resumes"] == 0
    assert lab.json("show", "invoice-1")["id"] == other.id


@pytest.mark.expects_log("stalled")
@on_redis
def test_a_first_message_that_is_never_sent_or_taken_is_stalled_and_resumed(lab):
    lone, joined, untaken = (lab.case() for _ in range(3))

    def die(case, shape, after):
        case.app = lab.new_app()
        with once_at("before ticketing", lambda: os._exit(9), after):
            failwell.start(order(case, shape), key=case.name, deadline="1h")

    for args in [(lone, "task", 0), (joined, "chord", 1)]:
        starter = multiprocessing.get_context("fork").Process(target=die, args=args)
        starter.start()
        starter.join()
        assert starter.exitcode == 9
    failwell.start(order(untaken, queue=untaken.name), key=untaken.name)
    for case in (lone, joined, untaken):
        lab.seen(case.name, lambda run: run.stalled, 30)
    for case, value, ran in [
        (lone, "a()", "a"),
        (joined, "c([a(), b()])", "abc"),
        (untaken, "a()", "a"),
    ]:
        again = failwell.start(case.step("other"), key=case.name)
        with Lookout(context := AppContext.of(lab.app)) as lookout:
            record = context.store.load(lab.report(case.name).id)
            assert Judge(context, lookout, record).judge().fates  # That has not hidden the stall.
        lab.resume(case.name)
        work_off(case)
        assert (again.get(timeout=30), case.names("start")) == (value, [*ran])
        assert (lab.ended(case.name).state, lab.report(case.name).gaps) == ("succeeded", False)


def test_a_publish_that_fails_frees_the_key(lab, proxy):
    case = behind(proxy, lab, "broker_url")
    proxy.cut()
    with pytest.raises(OperationalError):
        failwell.start(order(case), key=case.name)
    with pytest.raises(failwell.UnknownRun):
        lab.report(case.name)
    proxy.heal()
    assert failwell.start(order(case), key=case.name).get(timeout=30) == "a()"


@pytest.mark.parametrize(("shape", "ran"), [("task", "a"), ("chord", "abc")])
def test_what_the_broker_took_of_a_failed_publish_never_runs(lab, proxy, shape, ran):
    case = behind(proxy, lab, "broker_url")
    workflow = order(case, shape, queue=case.name)
    # With its queue declared, the message is the first thing that gets no reply.
    case.app.signature("lab.add", (1, 1), queue=case.name).delay()
    point = "before ticketing" if shape == "task" else "after publishing"
    polls = shape == "chord" and lab.kind != "redis"
    fault = proxy.drop_replies if shape == "task" else proxy.cut
    with once_at(point, fault, after=polls), pytest.raises(OperationalError):
        failwell.start(workflow, key=case.name)
    assert waiting_in(lab, case.name) == 2 + polls
    proxy.heal()
    again = failwell.start(order(case, shape, queue=case.name), key=case.name)
    work_off(case)
    assert lab.ended(again).state == "succeeded"
    assert case.names("start") == [*ran, "warm"]


@pytest.mark.expects_log("A worker will send what is left")
@pytest.mark.parametrize("touched_by", ["a worker", "another start"])
def test_a_run_that_has_been_touched_is_sent_in_full(lab, proxy, touched_by):
    case, others = behind(proxy, lab, "broker_url"), []
    options = {} if touched_by == "a worker" else {"queue": case.name}

    def fault():
        proxy.cut()
        if touched_by == "a worker":
            case.wait_started("a")
        else:
            others.append(failwell.start(order(lab.case()), key=case.name))

    members = group(case.task("step", name=name).set(**options) for name in "abc")
    with once_at("after publishing", fault):
        result = failwell.start(members, key=case.name)
    proxy.heal()
    work_off(case)
    assert lab.ended(case.name).state == "succeeded"
    for one in (result, *others):
        assert one.get(timeout=30) == ["a()", "b()", "c()"]
    assert case.names("start") == [*"abc", "warm"]


@on_redis
@pytest.mark.expects_log("A worker will send what is left", "no errback ran")
@pytest.mark.parametrize(
    ("options", "terms", "error"),
    [({"expires": 0.001}, {}, "expired"), ({}, {"resumable": False}, "has no copy to send")],
)
def test_what_is_left_of_a_start_and_cannot_be_sent_ends(lab, proxy, options, terms, error):
    case = behind(proxy, lab, "broker_url")
    members = group(case.step("a"), case.step("b").set(**options), case.step("c"))
    raising = pytest.raises(OperationalError) if terms else nullcontext()
    with once_at("after publishing", lambda: (proxy.cut(), case.wait_started("a"))), raising:
        failwell.start(members, key=case.name, **terms)
    proxy.heal()
    assert error in lab.ended(case.name).cause.error.message
    assert failwell.start(case.step("again"), key=case.name).results[0].get(timeout=30) == "a()"
    assert case.names("start") == (["a", "warm"] if terms else ["a", "c", "warm"])


@on_redis
def test_a_key_is_freed_when_the_journal_that_went_with_the_broker_is_back(lab, proxy):
    case = behind(proxy, lab, "broker_url", "failwell_backend")
    with once_at("before ticketing", proxy.cut), pytest.raises(OperationalError):
        failwell.start(order(case), key=case.name)
    assert lab.report(case.name).state == "running"
    proxy.heal()
    wait_for(lambda: keys.run_of(lab.store, case.name) is None, what="the key to be free")
    assert failwell.start(order(case), key=case.name).get(timeout=30) == "a()"


@on_redis
def test_a_journal_that_is_away_with_the_results_is_named(lab, proxy):
    impatient = {"retry_policy": {"max_retries": 0}}
    url = proxy.through(lab.settings["result_backend"])
    app = lab.new_app(result_backend=url, result_backend_transport_options=impatient)
    proxy.cut()
    with pytest.raises(failwell.JournalUnavailable):
        failwell.start(app.signature("lab.add", (1, 2)), key="away")


@on_redis
@pytest.mark.expects_log("is unreachable")
def test_with_the_journal_away_only_a_key_is_refused(lab, proxy):
    case = behind(proxy, lab, "failwell_backend")
    proxy.cut()
    with pytest.raises(failwell.JournalUnavailable):
        failwell.start(case.step("keyed"), key=case.name)
    results = [failwell.start(one) for one in (case.step("lone"), group(case.steps("ab")))]
    assert [one.get(timeout=30) for one in results] == ["lone()", ["a()", "b()"]]
    proxy.heal()
    assert [lab.ended(one).state for one in results] == ["succeeded"] * 2
    assert case.names("start") == ["a", "b", "lone", "warm"]


@pytest.mark.expects_log("passed its deadline", "finished late")
def test_a_step_that_is_running_at_the_deadline_finishes_and_keeps_its_value(lab):
    cases = lone, chained, joined = [lab.case() for _ in range(3)]
    header = [
        joined.step("a"),
        joined.step("X", gate="go"),
        joined.step("q").set(queue=joined.name),
    ]
    workflows = [
        lone.step("X", gate="go"),
        chained.step("a") | chained.step("X", gate="go") | chained.step("b"),
        chord(header, joined.step("b")),
    ]
    results = [
        failwell.start(workflow.on_error(case.errback()), key=case.name, deadline="1h")
        for case, workflow in zip(cases, workflows, strict=True)
    ]
    lab.seen(joined.name, lambda run: "succeeded" in run.counts)
    for case in cases:
        case.wait_started("X")
        let_an_hour_pass(case)
    for case, result in zip(cases, results, strict=True):
        with pytest.raises(failwell.DeadlineExceeded):
            result.get(timeout=30)
        assert lab.ended(case.name).state == "failed"
        with pytest.raises(failwell.CannotResume, match="not known to have finished"):
            lab.resume(case.name)
    for case in cases:
        case.open()
    work_off(joined)
    values = ["X()", "b(X(a()))", "b([a(), X(), q()])"]
    for case, value, ran in zip(cases, values, ["X", "Xab", "Xabq"], strict=True):
        lab.seen(case.name, lambda run: "finished late" in str(run))
        assert {"b", "q"}.isdisjoint(case.names("start"))
        assert case.result("X").state == "FAILURE"
        assert lab.resume(case.name).get(timeout=30) == value
        assert (lab.ended(case.name).state, case.names("start")) == ("succeeded", [*ran])
        assert [one["type"] for one in case.events("errback")] == ["DeadlineExceeded"]


@on_redis
@pytest.mark.expects_log("passed its deadline")
def test_a_deadline_ends_a_run_that_no_worker_takes(lab):
    case = lab.case()
    workflow = order(case, queue=case.name).on_error(case.errback())
    with pytest.raises(failwell.DeadlineExceeded):
        failwell.start(workflow, key=case.name, deadline=0.1).get(timeout=30)
    assert lab.ended(case.name).state == "failed"
    work_off(case)
    assert (case.names("start"), len(case.events("errback"))) == ([], 1)


@on_redis
def test_a_deadline_spares_a_run_whose_success_the_journal_has_missed(lab):
    case = lab.case()
    workflow = order(case, queue=case.name).on_error(case.errback())
    result = failwell.start(workflow, key=case.name, deadline="1h")
    # As a worker without failwell would.
    lab.app.backend.mark_as_done(result.id, "a()")
    let_an_hour_pass(case)
    assert (lab.ended(case.name).state, case.events("errback")) == ("succeeded", [])


@pytest.mark.expects_log("is unreachable", "passed its deadline")
def test_a_deadline_waits_for_the_spools_after_an_outage(servers, proxy, monkeypatch):
    broker, journal = servers("redis")
    with Desk(broker, proxy.through(journal)) as lab:
        context = AppContext.of(lab.app)
        result = failwell.start(order(lab.case()), deadline="1ms")

        def state_after_a_round():
            job_runner.run_timed(context, Complaints(), bool)
            return lab.report(result).state

        for turn, answers in ((proxy.cut, False), (proxy.heal, True)):
            turn()
            assert bool(context.journal.ask(lambda store: store.now(), probe=True)) is answers
        monkeypatch.setattr(guard, "PAUSE", 3600)
        assert state_after_a_round() == "running"
        monkeypatch.setattr(guard, "PAUSE", 0)
        assert state_after_a_round() == "failed"
