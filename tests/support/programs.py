"""Finding the programs that the tests need, and saying how to get the missing ones."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


class MissingServer(Exception):
    """A program is not installed. The message ends with the line that installs it."""


def find_program(name: str, *, package: str, prefer: Iterable[Path] = ()) -> Path:
    """Look for `name` in the `prefer` folders and then on PATH."""
    folders = [*map(str, prefer), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise MissingServer(f"{name} is not installed: sudo apt-get install {package}")
    return Path(found)
