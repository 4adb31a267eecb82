"""Writes that wait on local disk while the journal is down.

It is a buffer, not a journal: only the replay reads it, and whoever ends a dead process's step.
It is on disk because pool processes come and go during an outage, and any worker on the host can
replay it.
"""

import base64
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from failwell.core.records import CLOSED, FORMAT, MESSAGE
from failwell.core.ticket import digest, fresh
from failwell.store.interface import OVERTAKEN, Claim, Close, Write
from failwell.store.shared import logger, private_folder, temporary_folder, user

MAX_BYTES = 256 * 1024**2
MAX_DAYS = 7
#: What the smallest file takes on disk.
_BLOCK = 4096
#: In seconds. A draft is still being written until then.
_DRAFT_AGE = 600

#: Where format 1 has another name for a field.
_STORED = {
    "step_key": "token",
    "attempt_number": "turn",
    "owner": "holder",
    "finish_by": "care",
    "record": "row",
}
_FIELDS = {stored: name for name, stored in _STORED.items()}
_KINDS = {"Claim": Claim, "Close": Close}


class Spool:
    def __init__(self, namespace: str, identities: Sequence[str] = ("",)) -> None:
        """It writes under the first of its journal's ``identities``, and reads under all."""
        self._namespace, self._identities = namespace, identities

    def _folder(self, identity: str, create: bool = False) -> Path:
        name = digest(FORMAT, user(), identity, self._namespace)
        return private_folder(f"failwell-{name}", create)

    def _folders(self, unless: type[OSError] = OSError) -> list[Path]:
        found = []
        for identity in self._identities:
            with suppress(unless):
                found.append(self._folder(identity))
        return found

    def put(self, writes: Sequence[Write]) -> None:
        """Keeps one attempt's writes, in place of its earlier claim. Raises ``OSError``."""
        for _ in range(5):
            # A replay may remove the empty folder just then.
            with suppress(FileNotFoundError):
                return self._put(writes)
        return self._put(writes)

    def _put(self, writes: Sequence[Write]) -> None:
        folder, last = self._folder(self._identities[0], create=True), writes[-1]
        step = digest(last.run, last.step_key)
        name = step + digest(last.run, last.step_key, last.attempt_number, last.owner)
        claim, closed = folder / f"1-{name}.json", folder / f"0-{name}-{CLOSED}.json"
        if not isinstance(last, Close):
            data = _pack(writes)
            _check_room(folder, name, len(data))
            _write(claim, data)
            # The main process makes a claim that the pool process is slow to, and may come last.
            if closed.exists():
                claim.unlink(missing_ok=True)
            return
        data = _pack(writes if last.keep_message else [*_without_message(writes[:-1]), last])
        if not claim.exists():
            _check_room(folder, name, len(data))
        # A shutdown may release a step that has just closed, and must not erase that.
        _write(folder / f"0-{name}-{last.status}.json", data)
        claim.unlink(missing_ok=True)
        if last.attempt_number and not last.keep_message and last.status != OVERTAKEN:
            for earlier in folder.glob(f"?-{step}*.json"):
                with suppress(OSError, ValueError):
                    found, written = read(earlier), earlier.stat().st_mtime
                    if found[-1].attempt_number < last.attempt_number:
                        _write(earlier, _pack(_without_message(found)))
                        os.utime(earlier, (written, written))

    def files(self) -> list[Path]:
        """One for each attempt: oldest first, and a close before any claim that it overtakes."""
        try:
            found = sorted(
                (path.name[0], stat.st_mtime, path) for path, stat in _files(*self._folders())
            )
        except OSError:
            return []
        return [path for *_, path in found if path.suffix == ".json"]

    def claims(self, run: str, step_key: str) -> list[Claim]:
        """Those of a step's attempts that have yet to close."""
        found: list[Write] = []
        for folder in self._folders():
            with suppress(OSError):
                for file in folder.glob(f"1-{digest(run, step_key)}*.json"):
                    with suppress(OSError, ValueError):
                        found += read(file)
        return [one for one in found if isinstance(one, Claim)]

    def erase(self, run: str) -> None:
        """By their bytes, so that drafts and damaged files go too. Raises ``OSError``."""
        mark = f'"run": {json.dumps(run)}'.encode()
        for path, _ in _files(*self._folders(unless=FileNotFoundError)):
            with suppress(FileNotFoundError):
                if mark in path.read_bytes():
                    path.unlink()

    def tidy(self) -> None:
        """After a replay."""
        for folder in self._folders():
            with suppress(OSError):
                (folder / "full").unlink(missing_ok=True)
                _expire(folder)


def read(file: Path) -> list[Write]:
    """Raises ``OSError``, or ``ValueError`` if it is damaged."""
    try:
        writes = [_revive(*entry) for entry in json.loads(file.read_bytes())]
    except (AttributeError, KeyError, TypeError, ValueError):
        writes = []
    if not writes:
        raise ValueError(f"{file} is damaged")
    return writes


def expire() -> None:
    """Deletes this user's old writes, whatever their journal: it may be used no more."""
    with suppress(OSError):
        for folder in temporary_folder().glob("failwell-" + "[0-9a-f]" * 16):
            with suppress(OSError):
                _expire(private_folder(folder.name))


def _expire(folder: Path) -> None:
    lost = 0
    for path, found in _files(folder):
        limit = _DRAFT_AGE if path.suffix == ".draft" else MAX_DAYS * 86400
        if time.time() - found.st_mtime > limit:
            with suppress(FileNotFoundError):
                path.unlink()
                lost += path.suffix == ".json"
    if lost:
        logger.warning(
            "Deleted %d journal writes that waited in %s for over %d days, so their reports will "
            "have gaps.",
            *(lost, folder, MAX_DAYS),
        )
        (folder / "full").unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _check_room(folder: Path, name: str, size: int) -> None:
    # Measured about 64 times as it fills, by lot, since no one process sees all the writes.
    if int(name, 16) % (MAX_BYTES // 64) < max(size, _BLOCK):
        if not (folder / "full").exists() and _size(folder) + size > MAX_BYTES:
            (folder / "full").touch()
    if (folder / "full").exists():
        raise OSError(f"{folder} is full")


def _write(file: Path, data: bytes) -> None:
    draft = file.with_name(f"{fresh()}.draft")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _without_message(writes: Sequence[Write]) -> list[Write]:
    """The journal would delete it as the step closes."""
    return [
        replace(one, blobs={k: v for k, v in one.blobs.items() if k != MESSAGE + one.step_key})
        for one in writes
    ]


def _pack(writes: Sequence[Write]) -> bytes:
    entries = [
        [
            type(write).__name__,
            {_STORED.get(name, name): value for name, value in vars(write).items()}
            | {"blobs": {k: base64.b64encode(v).decode() for k, v in write.blobs.items()}},
        ]
        for write in writes
    ]
    return json.dumps(entries).encode()


def _files(*folders: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Other processes add and remove files meanwhile."""
    for folder in folders:
        with suppress(FileNotFoundError):
            for path in folder.iterdir():
                with suppress(FileNotFoundError):
                    yield path, path.stat()


def _size(folder: Path) -> int:
    return sum(max(found.st_size, _BLOCK) for _, found in _files(folder))


def _revive(kind: str, values: dict[str, Any]) -> Write:
    given = {_FIELDS.get(name, name): one for name, one in values.items()}
    blobs = {name: base64.b64decode(value) for name, value in given.pop("blobs", {}).items()}
    write: Write = _KINDS[kind](**given, blobs=blobs)
    return write
