"""An ended run's summary, fields and small blobs as one compressed value.

The frames of its tracebacks are kept apart, since the runs of a cause have the same ones.
"""

import re
import zlib
from dataclasses import dataclass, field
from hashlib import blake2s

#: What most packs contain, so that none need spell it out. Stored packs depend on every byte.
_COMMON = (
    b"Traceback (most recent call last):\\n\\nDuring handling of the above exception, another "
    b"exception occurred:\\n\\nThe above exception was the direct cause of the following exception:"
    b'ConnectionError: TimeoutError: ValueError: "retried","stopped","cancelled","lost","skipped":'
    b'"succeeded":"notes":["late":true,"repeatable":true,"turn":"seat":"sender":"queue":"n":'
    b'{"by":"","nodes":[["",[],false],["'
    b'"chain":[{"task": "", "args": [], "kwargs": {}, "options": {"task_id": "", "reply_to": ""}, '
    b'"subtask_type": null, "immutable": false}]'
    b'[{"lang":"py","task":"","id":"","shadow":null,"eta":null,"expires":null,"group":null,'
    b'"group_index":null,"retries":0,"timelimit":[null,null],"root_id":"","parent_id":null,'
    b'"argsrepr":"()","kwargsrepr":"{}","origin":"gen","ignore_result":false,'
    b'"replaced_task_nesting":0,"stamped_headers":null,"stamps":{}},{"correlation_id":"",'
    b'"reply_to":"","priority":0,"delivery_mode":2},"","celery","application/json","utf-8"]\n'
    b'[[], {}, {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
    b'{"id":"","state":"failed","cause":{"id":"","task":"","state":"failed","type":"",'
    b'"message":""},"counts":{"failed":1}}'
    b'{"id":"","task":"","args":"","worker":"celery@","start":17,"error":{"type":"","message":"",'
    b'"traceback":"","place":"","line":"/app/.py:","spot":""},"state":"succeeded","end":17'
)
_VERSION = b"1"
# Fields are JSON, so a traceback's line breaks are escaped, and no control character is bare.
_LINE = r'(?:[^\\"\x00-\x1f]|\\[^n\x00-\x1f])*'
#: Only places and code, which outlive the run. A syntax error's has no ", in", and quotes data.
_FRAMES = re.compile(rf'(?:\\n  File \\"[^"]*\\", line \d+, in {_LINE}(?:\\n    {_LINE})*)+')
#: What looks like frames in an error's own message may be any text.
_QUOTED = re.compile(r'"message": ?"(?:[^"\\]|\\.)*?  File ')
_MARK = re.compile("\x01([0-9]+)\x01")
_MISSING = r"\n  [its frames are no longer in the journal]"


@dataclass
class Pack:
    summary: str = ""
    #: With marks in the place of frames.
    fields: dict[str, str] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    #: The digest under which its frames are kept, and those once they are at hand.
    frames_id: str = ""
    frames: list[str] = field(default_factory=list)
    damaged: bool = False

    @classmethod
    def of(cls, summary: str, fields: dict[str, str], blobs: dict[str, bytes]) -> "Pack":
        found: dict[str, int] = {}

        def mark(match: re.Match[str]) -> str:
            return f"\x01{found.setdefault(match[0], len(found))}\x01"

        marked = {
            name: value if _QUOTED.search(value) else _FRAMES.sub(mark, value)
            for name, value in fields.items()
        }
        digest = blake2s("\n".join(found).encode(), digest_size=12).hexdigest() if found else ""
        return cls(summary, marked, blobs, digest, list(found))

    @staticmethod
    def can_hold(name: str, value: str) -> bool:
        return (name + value).isascii() and (name + value).isprintable()

    def whole_fields(self) -> dict[str, str]:
        frames = dict(enumerate(self.frames))
        return {
            name: _MARK.sub(lambda match: frames.get(int(match[1]), _MISSING), value)
            for name, value in self.fields.items()
        }

    def encode(self) -> bytes:
        lines = [self.summary, self.frames_id]
        lines += (f"{name}\t{value}" for name, value in self.fields.items())
        sizes = "\n".join(f"{name}\t{len(blob)}" for name, blob in self.blobs.items())
        parts = ["\n".join(lines).encode(), sizes.encode(), b"".join(self.blobs.values())]
        compressor = zlib.compressobj(zdict=_COMMON)
        return _VERSION + compressor.compress(b"\0".join(parts)) + compressor.flush()

    @classmethod
    def decode(cls, data: bytes) -> "Pack":
        try:
            text, sizes, rest = _inflate(data, whole=True).split(b"\0", 2)
            summary, frames_id, *lines = text.decode().split("\n")
            pack = cls(summary, dict(line.split("\t") for line in lines), {}, frames_id)
            start = 0
            for name, size in (line.split("\t") for line in sizes.decode().split("\n") if line):
                pack.blobs[name] = rest[start : (start := start + int(size))]
        except (ValueError, zlib.error):
            return cls(damaged=True)
        return pack

    def share_frames(self, other: "Pack") -> None:
        if other.frames_id == self.frames_id:
            self.frames = other.frames

    def encode_frames(self) -> bytes:
        return zlib.compress("\n".join(self.frames).encode())

    def decode_frames(self, data: bytes) -> None:
        try:
            self.frames = zlib.decompress(data).decode().split("\n")
        except (ValueError, zlib.error):
            self.frames = []


def _inflate(data: bytes, whole: bool) -> bytes:
    decompressor = zlib.decompressobj(zdict=_COMMON)
    inflated = decompressor.decompress(data[1:])
    if data[:1] != _VERSION or (whole and not decompressor.eof):
        raise ValueError("not a whole pack")
    return inflated


def summary_in(start: bytes) -> str:
    """From the first bytes of a pack. Empty if they are too few."""
    try:
        summary, complete, _ = _inflate(start, whole=False).partition(b"\n")
        return summary.decode() if complete else ""
    except (ValueError, zlib.error):
        return ""
