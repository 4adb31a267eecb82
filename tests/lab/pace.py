"""For a worker's ``imports``: makes every step count as quick, or none, however long it takes."""

import json
import math
import os

from failwell.engine.step import attempt

assert attempt.QUICK_STEP, "Setting a name that nothing reads would change nothing."
attempt.SURELY_ALIVE *= 0
attempt._CLOSE_TAKES *= math.inf
attempt.QUICK_STEP = math.inf if json.loads(os.environ["LAB"])["settings"]["lab_quick"] else -1
