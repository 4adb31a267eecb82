"""Workers that cannot decrypt: the release, and today's source without the key."""

import pytest
from cryptography.fernet import Fernet

from support import wait_for
from upgrade.rig import NEW, OLD, Rig

pytestmark = pytest.mark.worker


@pytest.mark.expects_log("Could not look after", "is lost")
def test_they_leave_a_dead_workers_step_to_one_that_can(servers, released):
    keys = {"failwell_encryption_keys": Fernet.generate_key().decode()}
    with Rig(released, *servers("redis")) as rig:
        rig.settings["failwell_lease"] = 1.5
        case = rig.case("sealed")
        case.break_down()
        doomed = rig.worker(NEW, "celery", 1, **keys)
        rig.ask(NEW, "publish", case.step("X", fault="hang").on_error(case.task("errback")))
        case.names("start", 1)
        others = [rig.worker(version, "other", 1) for version in (OLD, NEW)]
        doomed.kill()
        wait_for(lambda: all("Could not look after" in one.log() for one in others))
        assert "failwell_encryption_keys" in others[1].log()
        assert (case.report()["state"], case.names("errback")) == ("running", [])

        rig.worker(NEW, "celery", 1, **keys)
        assert case.states(case.ended()) == {"X": "lost"}
        assert case.names("errback") == ["WorkerLostError"]
        case.mend()
        rig.app.conf.update(keys)
        rig.ask(NEW, "resume", case.id("X"), rerun_lost=True)
        assert case.value("X") == "X()"
