"""What a lab's workers import."""

import json
import os

from lab.tasks import build

app = build(**json.loads(os.environ["LAB"]))
