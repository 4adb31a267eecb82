"""What a lab's workers import."""

import json
import os

from lab.deaths import die_at, miss_the_first_start, pause_after_sending
from lab.tasks import build

app = build(**json.loads(os.environ["LAB"]))
if moment := app.conf.get("lab_die"):
    die_at(moment)
if app.conf.get("lab_unseen_start"):
    miss_the_first_start()
if app.conf.get("lab_pause"):
    pause_after_sending()
