"""Tells a worker that was killed from one that is only silent.

Each worker keeps one connection open, which the system closes when the worker dies and leaves
open while it is frozen. A closed connection proves a death only if nothing else can have closed
it. So a worker also registers under the current epoch, which changes when the server restarts or
any worker's connection breaks.
"""

from abc import ABC, abstractmethod

from failwell.core.ticket import fresh

#: In seconds: how long the registration of a dead worker is kept.
KEPT_FOR = 7 * 86400
#: The kind of memo that says for how long a worker has been silent.
SILENCE = "silence"
_EPOCH = "epoch"


class Presence(ABC):
    """Its methods raise ``JournalUnavailable``."""

    def __init__(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self._was_connected = False
        #: Its connection has broken, and the epoch has yet to show that.
        self._broken = False

    def keep(self) -> None:
        """Connects if need be. One thread calls this again and again."""
        if not self._has_room():
            if self._was_connected:
                self._write(self.worker_id, "")
            self._was_connected = False
            self.close()
            return
        if not (self._was_connected and not self._broken and self._answers()):
            self._broken = self._was_connected
            self.close()
            if not self._connect():
                if self._was_connected:  # Its right to may be gone, and other workers' with it.
                    self._write(_EPOCH, fresh(4))
                    self._write(self.worker_id, "")
                    self._was_connected = False
                return
            if self._broken:
                self._write(_EPOCH, fresh(4))
            self._was_connected, self._broken = True, False
        if self._read(self.worker_id) != (epoch := self._epoch()):
            self._write(self.worker_id, epoch)

    def is_gone(self, worker_id: str) -> bool:
        """True only with proof that the worker has died."""
        if self._is_connected(worker_id) or not self._is_connected(self.worker_id) or self._broken:
            return False
        return self._read(worker_id) == self._epoch()

    def has_left(self, worker_id: str) -> bool:
        """It was connected once and is not now. That alone is no proof that it has died."""
        if self._is_connected(worker_id) or not self._is_connected(self.worker_id):
            return False
        return bool(self._read(worker_id))

    def is_open(self, worker_id: str) -> bool:
        """Its connection stands, so it is frozen, or its host has only just vanished."""
        return self._is_connected(worker_id)

    def leave(self) -> None:
        """For a process that lives on."""
        try:
            if self._was_connected:
                self._write(self.worker_id, "")
        finally:
            self.close()

    def _epoch(self) -> str:
        return f"{self._server_start()} {self._read(_EPOCH)}"

    def _has_room(self) -> bool:
        return True

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _connect(self) -> bool:
        """False if this server cannot show who is connected."""

    @abstractmethod
    def _answers(self) -> bool: ...

    @abstractmethod
    def _is_connected(self, worker_id: str) -> bool: ...

    @abstractmethod
    def _server_start(self) -> str: ...

    @abstractmethod
    def _read(self, name: str) -> str: ...

    @abstractmethod
    def _write(self, name: str, value: str) -> None: ...
