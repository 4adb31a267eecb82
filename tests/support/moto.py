"""A throwaway SQS: moto's server on a free loopback port."""

import itertools
import os
import sys
from pathlib import Path

from support.ports import HOST
from support.processes import Process, clean_environment
from support.servers import Server

# kombu 5.3 remembers a queue's URL for the whole process, whichever server it was on.
_numbers = itertools.count(1)


class Moto(Server):
    """It keeps nothing over a restart. Apps keep apart by the prefix in their ``options``."""

    _ready_signs = ("Running on http://",)

    @property
    def url(self) -> str:
        return f"sqs://dummy:dummy@{HOST}:{self.port}"

    def fresh(self) -> str:
        return self.url

    @property
    def environment(self) -> dict[str, str]:
        """So that no client, however it is made, looks for credentials or for the real SQS."""
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": HOST,
        }

    def options(self, **more: object) -> dict[str, object]:
        """For ``broker_transport_options``, with queues that no other app has."""
        own = {"region": "us-east-1", "is_secure": False}
        quick = {"wait_time_seconds": 1, "polling_interval": 0.05}
        return own | quick | {"queue_name_prefix": f"app{next(_numbers)}-"} | more

    def _launch(self) -> Process:
        command = [sys.executable, "-m", "support.moto_server", "-H", HOST, "-p", self.port]
        env = clean_environment("AWS_") | self.environment
        return Process(self._name, command, env=env, cwd=Path(__file__).parents[1])
