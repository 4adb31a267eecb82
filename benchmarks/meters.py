"""CPU time and memory of other processes, and the round trips that a server is asked for."""

import selectors
import socket
import sys
import threading
import time
from contextlib import suppress

import psutil

from support.ports import HOST


def _family(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(pid):
    """Of a process and all its descendants, also those that have ended."""
    total = 0.0
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            own = times.user + times.system
            if sys.platform == "linux":
                # The id of the process's CPU clock, which counts nanoseconds and not ticks.
                own = time.clock_gettime(~process.pid << 3 | 2)
            total += own + times.children_user + times.children_system
    return total


def resident_bytes(pid):
    return sum(process.memory_info().rss for process in _family(pid))


class TripCounter:
    """A proxy that counts each time a client speaks after the server did, or for the first time.

    So a pipeline is one round trip, and a long request is one too, whatever the protocol.
    """

    def __init__(self, server):
        self.trips = 0
        self._server = server
        self._listener = socket.create_server((HOST, 0))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._asking = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._closed.set()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    @property
    def url(self):
        port = self._listener.getsockname()[1]
        return self._server.url.replace(f":{self._server.port}/", f":{port}/")

    def _relay(self):
        while not self._closed.is_set():
            for key, _ in self._selector.select(0.1):
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj.fileno() >= 0:
                    self._forward(key.fileobj, *key.data)

    def _accept(self):
        client = self._listener.accept()[0]
        server = socket.create_connection((HOST, self._server.port))
        for source, sink in ((client, server), (server, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(source, selectors.EVENT_READ, (sink, client))

    def _forward(self, source, sink, client):
        with suppress(OSError):
            if data := source.recv(1 << 20):
                if source is not client:
                    self._asking.discard(client)
                elif client not in self._asking:
                    self._asking.add(client)
                    self.trips += 1
                sink.sendall(data)
                return
        for end in (source, sink):
            self._selector.unregister(end)
            end.close()
