"""Nautobot imports this from its JOBS_ROOT."""

import os
import time
from contextlib import suppress
from pathlib import Path

from celery.exceptions import SoftTimeLimitExceeded
from nautobot.apps.jobs import Job, StringVar, register_jobs

import failwell


class Configure(Job):
    case = StringVar()
    how = StringVar()
    # Nothing in its name says that it is a secret.
    community = StringVar()

    class Meta:
        has_sensitive_variables = True

    def run(self, *, case, how, community):
        folder = Path(os.environ["NAUTOBOT_ROOT"])
        self.logger.info("Connecting")
        with (folder / f"{case}.pids").open("a") as starts:
            starts.write(f"{os.getpid()}\n")
        if (folder / f"{case}.mended").exists() or how == "succeed":
            return {"length": len(community)}
        if how == "raise":
            raise ConnectionError("the switch is down")
        if how == "fail":
            self.fail("the switch said no")
            return {"refused": 1}
        if how == "stop":
            raise failwell.Stop("nothing to configure")
        while True:
            with suppress(SoftTimeLimitExceeded):
                time.sleep(60)


register_jobs(Configure)
