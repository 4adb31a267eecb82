"""Workers and publishers whose journal is full, or has been pruned."""

import pytest
import redis
from celery import group
from werkzeug.test import Client

import failwell
from failwell.context import AppContext
from failwell.core.records import WAITING
from failwell.engine import finish
from failwell.operate import doctor
from failwell.retention import eviction
from failwell.store.interface import Claim
from failwell.web import wsgi_app
from lab import Lab
from support import Redis, Worker, wait_for

MB = 1024**2


def journal_bytes(client):
    keys = list(client.scan_iter("failwell:*", count=5000))
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.memory_usage(key, samples=0)
    return sum(filter(None, pipeline.execute()))


def problems(app, level="problem"):
    found = doctor.examine(AppContext.of(app), patience=0.01)
    return " ".join(one.message for one in found if one.level == level)


@pytest.mark.worker
@pytest.mark.expects_log("The journal dropped ")
def test_tasks_with_a_countdown_do_not_fill_redis():
    with Redis(["--maxmemory", "12mb"]) as server, Lab(server.url, None) as lab:
        client = lab.enter_context(redis.Redis.from_url(server.url))
        lab.worker(settings={"worker_prefetch_multiplier": 2000})
        case = lab.case()
        early = lab.ended(case.step("early", "exception").delay())
        for number in range(1750):
            case.step(f"w{number}", padding="x" * 500).apply_async(countdown=3600)
        wait_for(lambda: client.hlen("unacked") == 1750)
        late = lab.ended(case.step("late", "exception").delay())
        wait_for(lambda: journal_bytes(client) < 1.2 * MB)
        # One that went unrecorded can be cancelled all the same.
        assert lab.cancel(case.id("w1749")) is None
        case.mend()
        for run in (early, late):
            lab.resume(run)
        assert len(case.wait("done", 2)) == 2
        assert not list(lab.folder.glob("failwell-*/*.json"))


@pytest.mark.worker
@pytest.mark.expects_log("The journal dropped ")
def test_in_an_outage_the_newest_failures_stay_resumable(redis_server):
    with Lab(redis_server.fresh(), None, failwell_max_bytes="300KB") as lab:
        worker, case, store = lab.worker(), lab.case(), AppContext.of(lab.app).store
        for number in range(200):
            case.step(f"f{number}", "exception").delay()
        case.wait("on_failure", 200)
        wait_for(lambda: store.count(["state:running"]) == [[0]])
        wait_for(lambda: "no longer be resumed" in worker.log() and store.usage().bytes < 280_000)
        case.mend()
        lab.resume(case.id("f199"))
        case.wait("done")
        [[held]] = store.count(["state:failed"])
        assert 90 < held < 199
        assert "ERROR" in next(line for line in worker.log().splitlines() if "is full" in line)
        assert "failed runs in all" in problems(lab.app)
        page = Client(wsgi_app(lab.app, authorize=lambda request: True))

        def metric_counts_the_lost():
            [[held]] = store.count(["state:failed"])
            metrics = page.get("/metrics").text
            return f"failwell_evicted_failed_runs_total {199 - held}.0" in metrics

        wait_for(metric_counts_the_lost)  # The resumed run may push out one more meanwhile.


def given_up(app, step_id):
    context = AppContext.of(app)
    for record in filter(None, map(context.store.load, context.store.find(step_id))):
        if not any(state.busy for state in record.step_states.values()):
            eviction.give_up(context, context.store, record)
    return not context.store.find(step_id)


@pytest.mark.worker
@pytest.mark.expects_log("The journal dropped ")
def test_runs_that_were_given_up_go_on_and_are_not_misreported(redis_server):
    with Lab(redis_server.fresh(), None, failwell_max_bytes="100KB") as lab:
        lab.worker(args=["-Q", "celery"])
        case, store = lab.case(), AppContext.of(lab.app).store
        later = {"queue": case.name}
        for number in range(60):
            fault = "exception" if number == 59 else None
            second = case.step(f"b{number}", fault).set(**later)
            (case.step(f"a{number}") | second | case.step(f"c{number}")).delay()
        case.wait("done", 60)
        members = [case.step("m1").set(queue="last"), case.step("m2").set(queue="nobody")]
        group(members).delay()
        wait_for(lambda: store.count(["state:running"])[0][0] < 60, what="runs to be given up")
        wait_for(lambda: store.usage().bytes < 100 * 1024)
        # Which runs the pruner takes depends on when it looks, and these two must be among them.
        wait_for(lambda: all(given_up(lab.app, case.id(name)) for name in ("b59", "m1")))
        lab.app.control.add_consumer(case.name)
        case.wait("done", 60 + 2 * 59)
        assert lab.ended(case.id("c59")).state == "failed"
        # One member is no proof for the group.
        lab.app.control.add_consumer("last")
        run = lab.seen(case.id("m1"), lambda run: run.counts == {"succeeded": 1})
        assert not finish.finish(AppContext.of(lab.app), store, run.id)
        assert run.state == "running"
        case.mend()
        lab.resume(case.id("c59"))
        case.wait("done", 181)
        assert len(set(case.names("done"))) == 181


@pytest.mark.worker
@pytest.mark.parametrize("results", ["redis", "sqlite"])
@pytest.mark.expects_log(r"is lost")
def test_a_prefetched_step_is_not_run_again_after_its_run_is_pruned(redis_server, results):
    url = redis_server.fresh()
    settings = {"worker_prefetch_multiplier": 4, "failwell_keep_succeeded": 0}
    with Lab(url, url if results == "redis" else results, **settings) as lab:
        case, store = lab.case(), AppContext.of(lab.app).store
        doomed = lab.worker(concurrency=1)
        case.step("busy", gate="never").delay()
        case.wait_started("busy")
        case.step("charge").delay()
        run = lab.seen(case.id("charge")).id
        assert [step_state.status for step_state in store.load(run).step_states.values()] == [
            WAITING
        ]
        doomed.kill()
        lab.cancel(run)
        lab.resume(lab.ended(run))
        worker = lab.worker(concurrency=1)
        case.wait("done")
        wait_for(lambda: store.load(run) is None)
        lab.redeliver()
        wait_for(lambda: "is dropped" in worker.log() or len(case.events("done")) > 1)
        assert case.names("done") == ["charge"]


@pytest.mark.worker
def test_a_task_that_never_ends_has_a_bounded_record(redis_server):
    url = redis_server.fresh()
    with Lab(url, url) as lab:
        lab.enter_context(Worker("lab.endless", env=lab.environment()))
        client, store = lab.enter_context(redis.Redis.from_url(url)), AppContext.of(lab.app).store
        for way, each in (("resend", 1), ("replace", 1), ("chain", 2), ("chord", 3)):
            case = lab.case(way)
            result = (case.task("again", way=way).set(immutable=True) | case.step("last")).delay()
            run = lab.seen(result).id
            case.wait("round", 3)
            early = set(store.load(run).step_states)
            case.wait("round", 60)
            wait_for(lambda: len(early - set(store.load(run).step_states)) >= 1, 30)  # noqa: B023
            case.open("end")
            assert result.get(timeout=60) == "last(ended)"
            report, record = lab.ended(run), store.load(run)
            assert (report.state, report.gaps) == ("succeeded", False)
            rounds = case.names("round")
            assert rounds == list(range(len(rounds)))
            assert len(record.step_states) < each * (len(rounds) - 15)
            assert len(record.fields) <= 3 * len(record.step_states)
            for step_key in early - set(record.step_states):
                assert not store.claim(Claim(run, step_key, 0, "late.1", "{}")).granted
            store.drop(run)
            assert client.zcard("failwell:lab:ids") == 0


def test_a_publisher_with_another_name_is_bounded_and_named(redis_server):
    with Lab(redis_server.fresh(), None, failwell_max_bytes="100KB") as lab:
        script = lab.new_app(name="script")
        client = lab.enter_context(redis.Redis.from_url(lab.settings["broker_url"]))

        def publish():
            group([script.signature("lab.add", (1, n)) for n in (1, 2)], app=script).delay()

        for _ in range(150):
            publish()
        wait_for(lambda: publish() or journal_bytes(client) < 120 * 1024, 10)
        assert "The namespace 'script' has" in problems(lab.app, "warning")


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
@pytest.mark.expects_log("so they are dropped")
def test_a_publisher_with_no_workers_drops_its_silent_runs(redis_server, kind):
    with Lab(redis_server.fresh(), None if kind == "redis" else kind) as lab:
        case = lab.case()
        old = group(case.steps("ab")).delay()
        store = AppContext.of(lab.app).store
        assert store.find(old.id)
        script = lab.new_app(failwell_keep_silent_for=0, failwell_keep_unsuccessful_for=0)
        group([script.signature("lab.add", (1, 2))], app=script).delay()
        assert not store.find(old.id)


def test_cancelling_a_mistyped_id_is_unconfirmed_and_costs_other_runs_nothing():
    with Redis() as server, Lab(server.url, None) as lab:
        client, store = (
            lab.enter_context(redis.Redis.from_url(server.url)),
            AppContext.of(lab.app).store,
        )

        def scripts_to_start(run):
            before = client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)
            first = {"task": "t", "blobs": {"m:a": b"x"}, "ids": [f"{run}-step"]}
            cancelled = store.claim(Claim(run, "a", 0, "boot.1", "{}", **first)).cancelled
            return client.info("commandstats")["cmdstat_evalsha"]["calls"] - before, cancelled

        store.beat("boot", "{}", 60_000)
        answer = failwell.cancel("queued-step", app=lab.app)
        assert (answer, scripts_to_start("other")) == (None, (1, False))
        assert scripts_to_start("queued")[1] is True
