"""A TCP proxy that breaks the network between a client and one of our servers, on demand."""

import contextlib
import enum
import select
import socket
import threading

from support.ports import HOST, free_port
from support.servers import Server


class _Mode(enum.Enum):
    HEALTHY = enum.auto()
    CUT = enum.auto()
    FROZEN = enum.auto()
    DROPPING_REPLIES = enum.auto()


class _Link:
    """One client's connection, and ours to the server on its behalf."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client = client
        self.server = server
        self.lost_bytes = False

    def sever(self) -> None:
        # Unlike close(), shutdown() wakes the threads that are reading.
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Listens on `port` from the moment it is made. Each fault replaces the one before."""

    def __init__(self, server: Server) -> None:
        self.port = free_port()
        self._server = server
        self._mode = _Mode.CUT
        self._changed = threading.Condition()
        self._links: set[_Link] = set()
        self._acceptor: threading.Thread | None = None
        self.heal()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return self.through(self._server.url)

    def through(self, url: str) -> str:
        """Turn one of the server's URLs, such as a `fresh()` one, into one through the proxy."""
        address = f"{HOST}:{self._server.port}/"
        if address not in url:
            raise ValueError(f"{url} does not lead to this proxy's server")
        return url.replace(address, f"{HOST}:{self.port}/")

    def cut(self) -> None:
        """Drop every connection and refuse new ones."""
        self._switch(_Mode.CUT)

    def freeze(self) -> None:
        """Accept connections but forward nothing. The bytes held back arrive after `heal()`."""
        self._switch(_Mode.FROZEN)

    def drop_replies(self) -> None:
        """Forward requests and swallow replies, so a client cannot tell that its write landed."""
        self._switch(_Mode.DROPPING_REPLIES)

    def heal(self) -> None:
        """Forward again. Connections that lost a reply are dropped, as TCP never skips bytes."""
        self._switch(_Mode.HEALTHY)

    def close(self) -> None:
        self.cut()

    def _switch(self, mode: _Mode) -> None:
        with self._changed:
            self._mode = mode
            for link in self._links:
                if mode is _Mode.CUT or (link.lost_bytes and mode is not _Mode.DROPPING_REPLIES):
                    link.sever()
            self._changed.notify_all()
        if mode is _Mode.CUT and self._acceptor:
            self._acceptor.join()
            self._acceptor = None
        elif mode is not _Mode.CUT and not self._acceptor:
            self._acceptor = _spawn(self._accept, socket.create_server((HOST, self.port)))

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while self._mode is not _Mode.CUT:
                # Polled, since no portable call wakes a thread that is blocked in accept().
                if select.select([listener], [], [], 0.05)[0]:
                    with contextlib.suppress(ConnectionError):
                        _spawn(self._serve, listener.accept()[0])

    def _serve(self, client: socket.socket) -> None:
        with client, socket.socket() as server:
            if server.connect_ex((HOST, self._server.port)) != 0:
                return
            link = _Link(client, server)
            with self._changed:
                if self._mode is _Mode.CUT:
                    return
                self._links.add(link)
            replies = _spawn(self._pump, link, server, client)
            self._pump(link, client, server)
            replies.join()
            with self._changed:
                self._links.remove(link)

    def _pump(self, link: _Link, source: socket.socket, sink: socket.socket) -> None:
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                data = source.recv(65536)
                with self._changed:
                    self._changed.wait_for(lambda: self._mode is not _Mode.FROZEN)
                    if data and source is link.server and self._mode is _Mode.DROPPING_REPLIES:
                        link.lost_bytes = True
                        continue
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(data)
        except OSError:
            link.sever()


def _spawn(target, *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
