"""What a lab's workers import."""

import json
import os
from importlib import import_module

from lab.tasks import build

app = build(**json.loads(os.environ["LAB"]))
# Imported only for a fault, since a released failwell, which has no points, also loads this app.
if point := app.conf.get("lab_die"):
    import_module("lab.deaths").die_at(point)
if mishap := app.conf.get("lab_mishap"):
    getattr(import_module("lab.deaths"), mishap)()
if unheard := app.conf.get("lab_unheard"):
    getattr(import_module("lab.unheard"), unheard)()
