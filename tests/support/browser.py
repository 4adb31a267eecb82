"""The installed Chromium, for tests that drive it with Selenium."""

import os
from pathlib import Path
from typing import NamedTuple

from support.programs import find_program

_PACKAGES = "chromium chromium-driver"
_HEADLESS_AND_OFFLINE = (
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)


class Chromium(NamedTuple):
    """Give Selenium both paths: without them it tries to download a browser."""

    binary: Path
    driver: Path
    args: tuple[str, ...]


def find_chromium() -> Chromium:
    # Chromium refuses to start as root with its sandbox on.
    as_root = ("--no-sandbox",) if os.geteuid() == 0 else ()
    return Chromium(
        binary=find_program("chromium", package=_PACKAGES),
        driver=find_program("chromedriver", package=_PACKAGES),
        args=(*_HEADLESS_AND_OFFLINE, *as_root),
    )
