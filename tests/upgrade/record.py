"""Writes the fixtures again, from the released source: ``make upgrade-fixtures``.

Do that only to add a run. The fixtures stand for journals that users already have.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from celery import chord

import failwell
from support import Postgres, Redis, forget_celery_environment, wait_for
from upgrade import dumps, release
from upgrade.rig import OLD, Rig


def chain(case, queue="celery", **how):
    return case.watched(case.step("a") | case.step("X", queue, **how) | case.step("b"))


def joined(case, queue="celery", **how):
    header = [case.step("a"), case.step("X", queue, **how)]
    return case.watched(chord(header, case.step("b"), app=case.app))


def later(case, countdown):
    return case.watched(case.step("a") | case.step("X").set(countdown=countdown) | case.step("b"))


def loop(case, max_failures):
    looping = case.task("loop", max_failures=max_failures).set(task_id=case.id("X"))
    return case.watched(looping | case.step("b"))


ENDED = {
    "succeeded": chain,
    "failed-lone": lambda case: case.watched(case.step("X", fault="raise")),
    "failed-chain": lambda case: chain(case, fault="raise"),
    "failed-chord": lambda case: joined(case, fault="raise"),
    "stopped": lambda case: chain(case, fault="stop"),
    "lost": lambda case: chain(case, fault="die"),
    "partial": lambda case: loop(case, max_failures=1),
    "failed-loop": lambda case: loop(case, max_failures=0),
}
#: No worker takes from the queue `backlog`. Each of these has done its step `a`.
RUNNING = {
    "queued-chain": lambda case: chain(case, "backlog"),
    "queued-chord": lambda case: joined(case, "backlog"),
    "to-cancel": lambda case: chain(case, "backlog"),
    "cancelled": lambda case: chain(case, "backlog"),
    "eta-due": lambda case: later(case, dumps.AGE // 2),
    "eta-far": lambda case: later(case, 86400),
    "retrying": lambda case: chain(case, fault="retry"),
    "abandoned": lambda case: chain(case, "doomed", fault="hang"),
}
UNSEEN = {"unseen": lambda case: case.watched(case.step("X", "backlog") | case.step("b"))}
SPOOLED = {
    "spooled-success": lambda case: case.step("X", "cut-off") | case.step("b", "cut-off"),
    "spooled-failure": lambda case: (
        case.step("a", "cut-off") | case.step("X", "cut-off", fault="raise") | case.step("b")
    ),
}


def publish(rig, workflows):
    cases = {name: rig.case(name) for name in workflows}
    for name, case in cases.items():
        case.break_down()
        workflows[name](case).apply_async()
    return cases


def shut_down(worker):
    worker.stop(60)
    assert worker.returncode == 0, worker.log()


def spool(rig):
    with Redis() as journal:
        journal.stop()
        worker = rig.worker(OLD, "cut-off", failwell_backend=journal.url)
        cases = publish(rig, SPOOLED)
        cases["spooled-success"].value("b")
        wait_for(rig.app.AsyncResult(cases["spooled-failure"].id("b")).ready)
        shut_down(worker)
    [folder] = rig.folder.glob("failwell-*")
    files = sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)
    return {path.name: path.read_text() for path in files}


def play(rig):
    worker, doomed = rig.worker(OLD, "celery"), rig.worker(OLD, "doomed")
    ended = publish(rig, ENDED)
    for case in ended.values():
        case.names("ended", 1)
    running = publish(rig, RUNNING | UNSEEN)
    for name in RUNNING:
        case = running[name]
        case.seen(lambda run, case=case: case.states(run)["a"] == "succeeded", step="a")
    running["retrying"].names("start", 2)
    running["abandoned"].names("start", 2)
    rig.ask(OLD, "cancel", running["cancelled"].id("a"))
    # Once it has the steps that wait, which it gives back to the broker as it stops.
    control = rig.app.control.inspect([worker.name], timeout=30)
    waiting = [running[name].id("X") for name in ("eta-due", "eta-far", "retrying")]
    wait_for(lambda: all(id in str(control.scheduled()) for id in waiting))
    shut_down(worker)
    doomed.kill()
    return {name: case.report(OLD) for name, case in (ended | running).items()}


def record(rig):
    from failwell.journal.sql_schema import metadata

    fixture = {"spool": spool(rig), "reports": play(rig), "taken": int(time.time())}
    # Leaves out the workers' own mailboxes.
    broker = dumps.dump_redis(rig.broker)
    fixture["broker"] = {key: entry for key, entry in broker.items() if "pidbox" not in key}
    if rig.backend.startswith("redis"):
        return fixture | {"redis": dumps.dump_redis(rig.backend)}
    results = dumps.dump_results(rig.app.backend)
    return fixture | {"sql": dumps.dump_sql(rig.backend, metadata), "results": results}


def main(released):
    assert Path(failwell.__file__).is_relative_to(released)
    forget_celery_environment()
    with Redis() as redis, Postgres() as postgres:
        stores = {"redis": redis.fresh(), "postgres": f"db+{postgres.fresh()}", "sqlite": "sqlite"}
        for store, backend in stores.items():
            with Rig(released, redis.fresh(), backend) as rig:
                text = json.dumps(record(rig), indent=0)
            # Tracebacks name this machine's folders.
            for folder in (sys.prefix, released, release.ROOT):
                text = text.replace(str(folder), "/srv")
            (dumps.FIXTURES / f"{store}.json").write_text(text + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            source = release.extract(Path(temporary))
            path = os.pathsep.join(map(str, [source, release.ROOT / "tests"]))
            again = [sys.executable, "-m", "upgrade.record", source]
            subprocess.run(again, env=os.environ | {"PYTHONPATH": path}, check=True)
