"""For how long the main process holds an acknowledgement back."""

from functools import partial
from types import SimpleNamespace

import pytest
from kombu.asynchronous.timer import Timer

from failwell.adapters import handshake
from failwell.adapters.handshake import PATIENCE, Handshake


class Rig:
    def __init__(self):
        self.now, self.gone, self.timer = 100.0, [], Timer()
        self.handshake = Handshake(self)

    def hold(self, number):
        self.handshake.hold(number, partial(self._let_go, number))

    def _let_go(self, number):
        self.gone.append(number)
        self.handshake.release(number)

    def come_round(self):
        [due] = self.timer.queue
        self.timer.clear()
        due.entry()


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()
    monkeypatch.setattr(handshake, "time", SimpleNamespace(monotonic=lambda: rig.now))
    return rig


def test_a_request_gets_its_whole_patience_unless_it_has_claimed(rig):
    rig.hold(1)
    rig.now += 0.9 * PATIENCE
    rig.hold(2)
    rig.hold(3)
    rig.handshake.give(3)
    rig.now += 0.2 * PATIENCE
    rig.come_round()
    assert rig.gone == [1, 3]
    rig.now += PATIENCE
    rig.come_round()
    assert rig.gone == [1, 3, 2]
    assert not rig.timer.queue
