"""Finding the programs that the tests need, and saying how to get the missing ones."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from support.ports import HOST


class MissingServer(Exception):
    """A program is not installed. The message ends with the line that installs it."""


def find_program(name: str, *, package: str, prefer: Iterable[Path] = ()) -> Path:
    """Look for `name` in the `prefer` folders and then on PATH."""
    folders = [*map(str, prefer), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise MissingServer(f"{name} is not installed: sudo apt-get install {package}")
    return Path(found)


def make_certificate(folder: Path) -> tuple[str, str]:
    """A self-signed one for the loopback address, and its key."""
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = ["-subj", "/CN=failwell", "-addext", f"subjectAltName=IP:{HOST}"]
    files = ["-keyout", key, "-out", cert]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return cert, key
