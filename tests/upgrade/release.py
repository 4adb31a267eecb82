"""The released source, from git."""

import subprocess
from pathlib import Path

from support import MissingServer
from support.programs import find_program

COMMIT = "adcd7e4427e4d9cb7776291c8c653704a18d4c6b"
ROOT = Path(__file__).resolve().parents[2]


def extract(folder: Path) -> Path:
    """Returns the folder to put first on PYTHONPATH."""
    program = find_program("git", package="git")

    def git(*args):
        return subprocess.run([program, "-C", ROOT, *args], capture_output=True, check=False)

    if git("cat-file", "-e", COMMIT).returncode:
        # `--depth` would make a whole clone shallow.
        shallow = git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true"
        if shallow:
            git("fetch", "--depth=1", "origin", COMMIT)
    archive = git("archive", COMMIT, "src")
    if archive.returncode:
        raise MissingServer(f"the released source is not in this copy: git fetch origin {COMMIT}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
