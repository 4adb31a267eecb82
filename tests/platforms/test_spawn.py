"""A prefork pool whose processes are spawned, as on macOS, and get the app by pickle."""

import pickle

import psutil
import pytest
from celery import Celery
from celery.app.defaults import NAMESPACES

import failwell
from lab import Lab
from lab.platforms import MatrixTests


def test_a_pickled_app_has_failwell_too():
    app = Celery("shop", broker="memory://", set_as_current=False)
    failwell.install(app)
    assert pickle.loads(pickle.dumps(app)).failwell_context.installed


class SpawningLab(Lab):
    def worker(self, **options):
        # Celery 5.6 has no setting for it, and goes by billiard's default for the platform.
        if "pool_start_method" in NAMESPACES["worker"]:
            settings = {"worker_pool_start_method": "spawn"}
        else:
            settings = {"lab_mishap": "spawn_by_default"}
        settings |= {"lab_spawns": True, "include": ["lab.app"]}
        # Celery kills a process that takes 4 s to start, as fourteen at once do on two cores.
        settings["worker_proc_alive_timeout"] = 120
        worker = super().worker(settings=settings, **options)
        if "pool" not in options:
            commands = [psutil.Process(pid).cmdline() for pid in self.processes(worker)]
            assert any("spawn_main" in " ".join(command) for command in commands)
        return worker


@pytest.fixture(scope="module")
def lab(servers):
    with SpawningLab(*servers("redis")) as lab:
        yield lab


class TestMatrix(MatrixTests):
    pass
