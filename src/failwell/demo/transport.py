"""The embedded broker: kombu's folder of messages, with each message appearing whole."""

import time
from pathlib import Path
from uuid import uuid4

from kombu.transport import filesystem
from kombu.utils.json import dumps


class Channel(filesystem.Channel):
    def _put(self, queue: str, payload: object, **_: object) -> None:  # type: ignore[override]
        """kombu writes in place, so a worker that polls often can take a file that is empty."""
        draft = Path(self.data_folder_out, f"{time.monotonic_ns():020}_{uuid4()}")
        draft.write_text(dumps(payload), encoding="utf-8")
        draft.rename(f"{draft}.{queue}.msg")


class Transport(filesystem.Transport):
    Channel = Channel
