"""What a benchmark finds, as a table and as JSON."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "build" / "bench"


@dataclass
class Figure:
    label: str
    unit: str
    plain: float | None
    failwell: float
    #: The target: an upper limit on ``failwell`` itself, or on its ratio to ``plain``.
    at_most: float | None = None
    ratio_at_most: float | None = None

    @property
    def ratio(self):
        comparable = self.plain and self.plain > 0 and self.unit not in ("x", "MB")
        return self.failwell / self.plain if comparable else None

    @property
    def met(self):
        if self.ratio_at_most is not None:
            return self.ratio <= self.ratio_at_most
        return None if self.at_most is None else self.failwell <= self.at_most

    @property
    def target(self):
        if self.ratio_at_most is not None:
            return f"ratio <= {_number(self.ratio_at_most)}"
        return "" if self.at_most is None else f"<= {_number(self.at_most)}"


def _number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"


def table(name, figures):
    line = "{:<52}{:<9}{:>9}{:>10}{:>7}  {:<15}{}"
    lines = [line.format(name, "unit", "plain", "failwell", "ratio", "target", "")]
    for one in figures:
        numbers = map(_number, (one.plain, one.failwell, one.ratio))
        verdict = {True: "met", False: "MISSED", None: ""}[one.met]
        lines.append(line.format(f"  {one.label}", one.unit, *numbers, one.target, verdict))
    return "\n".join(map(str.rstrip, lines))


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def save(path, name, figures, **about):
    """Replaces one benchmark's entry, so that each can be run again on its own."""
    entry = about | {
        "at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": f"{platform.platform()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "celery": version("celery"),
        "figures": [asdict(one) | {"ratio": one.ratio, "met": one.met} for one in figures],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(load(path) | {name: entry}, indent=2) + "\n")
