"""What the shop's workers import."""

import json
import os

import failwell
from upgrade.shop import build

app = build(**json.loads(os.environ["SHOP"]))
print(f"failwell is {failwell.__file__}")
