"""A prefork pool whose processes are spawned, as on macOS, and get the app by pickle."""

import pickle

import psutil
import pytest
from celery import Celery, chord
from celery.app.defaults import NAMESPACES

import failwell
from lab import Lab


def test_a_pickled_app_has_failwell_too():
    app = Celery("shop", broker="memory://", set_as_current=False)
    failwell.install(app)
    assert pickle.loads(pickle.dumps(app)).failwell_context.installed


@pytest.fixture(scope="module")
def lab(servers):
    with Lab(*servers("redis")) as lab:
        # Celery 5.6 has no setting for it, and goes by billiard's default for the platform.
        if "pool_start_method" in NAMESPACES["worker"]:
            settings = {"worker_pool_start_method": "spawn"}
        else:
            settings = {"lab_mishap": "spawn_by_default"}
        lab.spawning = lab.worker(settings=settings | {"lab_spawns": True, "include": ["lab.app"]})
        yield lab


@pytest.mark.worker
@pytest.mark.expects_log("stopped: access revoked")
@pytest.mark.parametrize(
    ("fault", "state", "errbacks"),
    [("exception", "failed", 1), ("stop", "stopped", 0), ("kill_child", "lost", 1)],
)
def test_a_spawned_pool_ends_and_resumes_as_a_forked_one(lab, fault, state, errbacks):
    commands = [psutil.Process(pid).cmdline() for pid in lab.processes(lab.spawning)]
    assert any("spawn_main" in " ".join(command) for command in commands)
    case = lab.case()
    by = chord([case.step("s"), case.step("X", fault)], case.task("step", name="b"))
    first = case.task("replace", name="r", by=by).set(task_id=case.id("b"))
    result = (first | case.step("c")).on_error(case.errback()).delay()
    run = lab.ended(result)
    assert case.states(run) == {"s": "succeeded", "X": state, "b": "skipped", "c": "skipped"}
    assert (run.gaps, len(case.events("errback"))) == (False, errbacks)
    case.mend()
    assert lab.resume(result, rerun_lost=True).get(timeout=30) == "c(b([s(), X()]))"
    assert case.names("start") == ["X", "X", "b", "c", "s"]
