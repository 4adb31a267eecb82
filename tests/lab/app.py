"""What a lab's workers import."""

import json
import os

from lab import deaths
from lab.tasks import build

app = build(**json.loads(os.environ["LAB"]))
if moment := app.conf.get("lab_die"):
    deaths.die_at(moment)
if mishap := app.conf.get("lab_mishap"):
    getattr(deaths, mishap)()
