"""What a lab's workers import."""

import json
import os

from lab.deaths import die_at
from lab.tasks import build

app = build(**json.loads(os.environ["LAB"]))
if moment := app.conf.get("lab_die"):
    die_at(moment)
