"""Keeps workflows in flight, and writes down what their clients are told."""

import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

from chaos.summary import shape
from chaos.twin.flows import Order

#: Sending waits while this many workflows are in flight.
BACKLOG = 120
#: In seconds: a silence of all tasks after which a workflow counts as stuck, if no fault is on.
PATIENCE = 30


@dataclass
class Flight:
    order: Order
    sendings: int = 0
    ids: str | list[str] | None = None
    #: How many attempts of this sending have yet to end.
    left: int = 0


class Traffic:
    def __init__(self, cluster, orders, rate):
        self.cluster, self.diary, self.app = cluster, cluster.diary, cluster.client()
        self.flights, self.flying = [], {}
        self._waiting, self._interval = deque(map(Flight, orders)), 1 / rate
        self._due, self._read, self._progress = time.monotonic(), 0, time.monotonic()
        self._sending, self._lock = True, threading.Lock()

    @property
    def all_sent(self):
        with self._lock:
            again = any(one.sendings < one.order.times for one in self.flying.values())
            return not self._waiting and not again

    def run(self, stopping):
        while not stopping.wait(0.03):
            with self._lock:
                self._follow()
                # After a stall it catches up, as fast as the workers allow.
                for _ in range(10):
                    ready = self._sending and self._waiting and self._due <= time.monotonic()
                    if ready and len(self.flying) < BACKLOG:
                        self._due += 0 if self._waiting[0].sendings else self._interval
                        self._send(self._waiting.popleft())

    def add(self, order):
        """Sends one more workflow, also during a lull."""
        with self._lock:
            self._send(Flight(order))

    @contextmanager
    def lull(self):
        """Lets what is in flight end, and sends nothing more meanwhile."""
        with self._lock:
            self._sending, self._progress = False, time.monotonic()
        while self.flying and time.monotonic() - self._progress < PATIENCE:
            time.sleep(0.02)
        with self._lock:
            for number in self.flying:
                self.diary.write("stuck", flow=number)
            self.flying.clear()
        yield
        self._sending = True

    def _send(self, flight):
        order, flow = flight.order, flight.order.flow
        if not flight.sendings:
            self.flights.append(flight)
            due = {"attempts": order.attempts, "inputs": flow.inputs, "value": flow.value}
            about = {"shape": shape(flow.tree), "plain_sender": order.plain_sender}
            self.diary.write("planned", flow=flow.number, times=order.times, **due, **about)
        self.diary.write("sending", flow=flow.number)
        flight.sendings, flight.left = flight.sendings + 1, sum(order.attempts.values())
        try:
            flight.ids = self.cluster.send(order)
        except Exception as error:
            self.diary.write("refused", flow=flow.number, error=repr(error)[:300])
        else:
            self.flying[flow.number] = flight

    def _follow(self):
        new = self.diary.read()[self._read :]
        self._read += len(new)
        for entry in new:
            if entry["event"] == "errback":  # It has its violation, and may never end.
                self.flying.pop(entry["flow"], None)
            elif entry["event"] == "done" and (flight := self.flying.get(entry["flow"])):
                self._progress, flight.left = time.monotonic(), flight.left - 1
                if not flight.left:
                    del self.flying[entry["flow"]]
                    if flight.sendings < flight.order.times:
                        self._waiting.appendleft(flight)

    def tell(self, flight):
        """Writes down what the holder of a workflow's final ids gets."""
        ids = flight.ids if isinstance(flight.ids, list) else [flight.ids]
        metas = [self.app.backend.get_task_meta(one, cache=False) for one in ids]
        states, values = ([meta[name] for meta in metas] for name in ("status", "result"))
        value = values if isinstance(flight.ids, list) else values[0]
        self.diary.write("told", flow=flight.order.flow.number, states=states, value=value)
