"""The one header that failwell adds to a message: its place in a run."""

import os
import re
from hashlib import blake2s
from typing import NamedTuple

HEADER = "failwell"
FORMAT = "1"

#: The journal has not yet been told what follows this message.
PLAN = "p"
#: Some of the run's messages were sent unrecorded, so its count of open steps proves nothing.
UNTRACKED = "l"
#: Only the step's failed loop items are redone; its result and successors are left alone.
REDO = "r"
#: The sender chose ``argsrepr`` or ``kwargsrepr``.
OWN_REPR = "a"
#: The run was resumed after a revoke, so revoked stamps no longer count.
REVOKE_LIFTED = "s"
#: The step is a ``link`` callback.
LINKED = "k"
#: A process without failwell sent the message.
FOREIGN = "f"
#: Such a process began the run, and may send the same ids again, into the same run.
REUSED = "u"
#: The run was started with ``resumable=False``.
UNSAVED = "n"
#: The run has a deadline. The digits after it say when, on the clock of whoever set it.
DEADLINE = "d"
#: The run was started with ``roll_back=True``.
ROLL_BACK = "b"
#: What a step passes on to the messages that it sends, beside its deadline.
INHERITED = REVOKE_LIFTED + REUSED + UNSAVED + ROLL_BACK
_INHERITED = re.compile(f"[{INHERITED}]|{DEADLINE}[0-9]+")
_DEADLINE = re.compile(f"{DEADLINE}([0-9]{{1,18}})")


def inherited(flags: str) -> str:
    return "".join(_INHERITED.findall(flags))


def deadline_in(flags: str) -> int:
    """In Unix milliseconds; 0 if there is none."""
    return int(found[1]) if (found := _DEADLINE.search(flags)) else 0


def fresh(size: int = 8) -> str:
    return os.urandom(size).hex()


def digest(*parts: object, size: int = 8) -> str:
    text = "\0".join(map(str, parts))
    return blake2s(text.encode(errors="replace"), digest_size=size).hexdigest()


def run_id(*seed: object) -> str:
    """A new run's id; the same each time for the same seed."""
    text = digest(*seed, size=16) if seed else fresh(16)
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


class Ticket(NamedTuple):
    run: str
    #: Names one step's message. It follows from the sender's key, so a sender that runs twice
    #: sends the same key twice, and the journal lets only one copy run.
    step_key: str
    #: Goes up with each retry and resume of the step.
    attempt_number: int = 0
    #: New with every publish: tells a redelivery from a second copy.
    nonce: str = ""
    #: The ``key`` of the attempt that sent the message.
    sender: str = ""
    flags: str = ""
    #: The run whose task started this one.
    parent: str = ""
    #: When the run was last resumed, in Unix milliseconds.
    resumed: int = 0
    #: The ``allow_failure`` scope whose remaining steps are skipped.
    skip: str = ""
    #: A digest of the id of the chord whose body this is.
    join: str = ""
    #: Its place among the messages of its sender.
    position: int = 0

    @property
    def key(self) -> str:
        return f"{self.step_key}:{self.attempt_number}"

    @property
    def mark(self) -> int:
        """Stands for this attempt among those of all runs, in 63 bits and never as 0."""
        return int(digest(self.run, self.key), 16) >> 1 or 1

    def pack(self) -> str:
        return _PACKED % self

    @classmethod
    def unpack(cls, text: str) -> "Ticket":
        run, key, number, nonce, sender, flags, parent, resumed, skip, join, at = text.split("|")
        return cls(
            run, key, int(number), nonce, sender, flags, parent, int(resumed), skip, join, int(at)
        )

    def header(self, namespace: str, step_id: str) -> str:
        return _seal(namespace, step_id) + self.pack()


_PACKED = "%s|%s|%d|%s|%s|%s|%s|%d|%s|%s|%d"
_WELL_PACKED = re.compile(re.escape(_PACKED).replace("%s", "[^|]*").replace("%d", "[0-9]{1,18}"))


def packed_in(header: object, namespace: str, step_id: str) -> str | None:
    """``None`` for a header in a newer format, another app's, or copied from another task."""
    seal = _seal(namespace, step_id)
    if isinstance(header, str) and header.startswith(seal):
        if _WELL_PACKED.fullmatch(packed := header[len(seal) :]):
            return packed
    return None


def _seal(namespace: str, step_id: str) -> str:
    return f"{FORMAT}|{namespace}|{step_id}|"
