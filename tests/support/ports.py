"""Free loopback ports."""

import random
import socket

HOST = "127.0.0.1"

# Below the kernel's own range, where an outgoing connection could take a stopped server's port.
_PORTS = range(17000, 25000)
# Not the global generator, which tests may seed alike in several processes.
_random = random.SystemRandom()
_handed_out: set[int] = set()


def free_port() -> int:
    """Return a port that nothing listens on and that this process has not been given before."""
    for port in _random.sample(_PORTS, 100):
        if port not in _handed_out and _is_free(port):
            _handed_out.add(port)
            return port
    raise OSError(f"No free port on {HOST} from {_PORTS.start} to {_PORTS.stop}")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True
