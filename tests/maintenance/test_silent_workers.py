"""A step is declared lost only with proof that its worker has died, or after a long silence."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
import redis

from lab import Lab
from support import Proxy, Redis, wait_for

pytestmark = pytest.mark.worker

SURVIVOR = {"pool": "threads", "args": ["-Q", "celery"]}
LOST = pytest.mark.expects_log("is lost")
MISSED = pytest.mark.expects_log("The journal missed the end of")
OUTAGE = pytest.mark.expects_log("is unreachable")


def start_on(lab, queue, **arguments):
    case = lab.case()
    step = case.step("X", gate="go", **arguments).set(queue=queue)
    result = (step | case.step("b")).on_error(case.errback()).delay()
    case.wait_started("X")
    lab.seen(result, lambda run: run.steps[0].state == "running")
    return case, result


def see_a_death_noticed(lab):
    """By then the rescuer has also looked at every worker that went silent earlier."""
    with lab.worker(pool="solo", args=["-Q", "doomed"]):
        _, result = start_on(lab, "doomed")
    assert lab.ended(result).cause.state == "lost"


def freeze_outside_sqlite(lab, worker):
    """Frozen in a transaction, it would lock everybody out of the file."""
    with closing(sqlite3.connect(f"{lab.folder}/results.db", timeout=60)) as file:
        file.execute("BEGIN EXCLUSIVE")
        worker.signal(signal.SIGSTOP)
        os.waitpid(worker.pid, os.WUNTRACED)


def finishes(lab, case, result):
    case.open()
    run = lab.ended(result)
    assert (run.state, case.names("start"), case.events("errback")) == ("succeeded", ["X", "b"], [])
    assert lab.new_app().AsyncResult(result.id).get(timeout=30) == "b(X())"


@LOST
@pytest.mark.parametrize("journal", ["redis", "postgres", "sqlite"])
def test_a_frozen_worker_goes_on_while_a_killed_one_is_noticed(servers, journal):
    with Lab(*servers(journal)) as lab:
        lab.worker(**SURVIVOR)
        frozen = lab.worker(pool="solo", args=["-Q", "frozen"])
        case, result = start_on(lab, "frozen")
        freeze_outside_sqlite(lab, frozen)
        see_a_death_noticed(lab)
        frozen.signal(signal.SIGCONT)
        finishes(lab, case, result)


@LOST
@OUTAGE
@pytest.mark.parametrize("how", ["restart", "cut"])
def test_a_connection_that_the_server_closed_is_no_proof_of_a_death(servers, how):
    with (
        Redis() as journal,
        Proxy(journal) as proxy,
        Lab(*servers("redis"), failwell_backend=proxy.url, failwell_lease="4s") as lab,
    ):
        if how == "cut":
            lab.worker(**SURVIVOR)
        frozen = lab.worker(pool="solo", args=["-Q", "frozen"])
        case, result = start_on(lab, "frozen")
        frozen.signal(signal.SIGSTOP, group=True)
        if how == "cut":
            proxy.cut()
            proxy.heal()
        else:
            journal.restart()
            lab.worker(**SURVIVOR)  # It has seen no outage.
        see_a_death_noticed(lab)
        frozen.signal(signal.SIGCONT, group=True)
        finishes(lab, case, result)


@LOST
@OUTAGE
def test_a_death_with_no_proof_is_noticed_though_outages_keep_coming(servers, redis_server):
    url = redis_server.fresh()
    with (
        Proxy(redis_server) as proxy,
        Lab(*servers("redis"), failwell_backend=url, failwell_lease="1s") as lab,
    ):
        far = {"failwell_backend": proxy.through(url)}
        survivor, store = lab.worker(**SURVIVOR, settings=far), lab.app.failwell_context.store
        with lab.worker(pool="solo", args=["-Q", "victim"], settings=far):
            case, result = start_on(lab, "victim")
            proxy.cut()
        for outages in range(1, 9):
            wait_for(lambda n=outages: survivor.log().count("is unreachable") >= n)
            proxy.heal()
            back = store.now()
            wait_for(lambda back=back: case.events("errback") or store.now() > back + 4000)
            if case.events("errback"):
                break
            proxy.cut()
        assert case.events("errback"), "each outage began the wait again"
        assert (lab.ended(result).cause.state, outages > 2) == ("lost", True)


@LOST
def test_a_dead_workers_step_is_lost_though_its_index_was_evicted(servers):
    broker, backend = servers("redis")
    with Lab(broker, backend) as lab, redis.from_url(backend) as client:
        lab.worker(**SURVIVOR)
        with lab.worker(pool="solo", args=["-Q", "victim"]):
            case, result = start_on(lab, "victim")
            assert client.delete(*client.keys("failwell:lab:held:*"))
        assert (lab.ended(result).cause.state, len(case.events("errback"))) == ("lost", 1)


@LOST
@MISSED
@OUTAGE
@pytest.mark.parametrize(("fault", "errbacks"), [(None, 0), ("exception", 1)])
def test_a_step_that_ended_after_the_journals_snapshot_is_not_lost(servers, fault, errbacks):
    broker, _ = servers("redis")
    with Redis() as server, Lab(broker, server.url) as lab:
        first = lab.worker(concurrency=1)
        case, result = start_on(lab, "celery", fault=fault)
        with redis.from_url(server.url) as client:
            client.save()
        shutil.copy(server.folder / "dump.rdb", lab.folder)
        case.open()
        lab.ended(result)
        server.kill()
        shutil.copy(lab.folder / "dump.rdb", server.folder)
        server.start()
        first.stop()
        lab.worker(**SURVIVOR)
        see_a_death_noticed(lab)
        run = lab.report(result.id)
        assert (run.state, run.gaps, len(case.events("errback"))) == ("running", True, errbacks)


@MISSED
@OUTAGE
@pytest.mark.expects_log("A journal write is lost", "stopped: access revoked")
def test_a_run_ends_though_its_close_was_lost_and_its_worker_lives_on(servers, redis_server):
    url = redis_server.fresh()
    with Proxy(redis_server) as proxy, Lab(*servers("redis"), failwell_backend=url) as lab:
        worker = lab.worker(concurrency=3, settings={"failwell_backend": proxy.through(url)})
        endings = {None: "succeeded", "exception": "failed", "stop": "stopped"}
        runs = {fault: start_on(lab, "celery", fault=fault) for fault in endings}
        proxy.cut()
        for case, _ in runs.values():
            case.open()
        for fault, (case, _) in runs.items():
            case.wait("after_return", 1 if fault else 2)
        wait_for(lambda: not lab.app.control.inspect([worker.name], limit=1).active()[worker.name])
        [spool] = lab.folder.glob("failwell-*")
        shutil.rmtree(spool)
        proxy.heal()
        for fault, (case, result) in runs.items():
            run = lab.ended(result)
            assert (run.state, run.gaps) == (endings[fault], True)
            assert len(case.events("errback")) == (fault == "exception")
        assert "The journal missed the end of" in worker.log()
