"""What the workers import."""

import json
import os
import random

from chaos.diary import Diary
from chaos.undo.tasks import build, die
from failwell import points

about = json.loads(os.environ["CHAOS"])
diary = Diary(about["folder"], about["worker"])
app = build(diary, about["settings"])
MAIN = os.getpid()

#: Moments that a kill from outside would seldom hit, and how often a pool process dies there.
RISKS = {"before closing": 0.01, "before finishing": 0.02, "before undoing": 0.03}
RISKS |= {"after publishing": 0.005, "after an undo": 0.03}


def at_risk(point, risk):
    def strike():
        in_pool = os.getpid() != MAIN
        if in_pool and not diary.mended and random.SystemRandom().random() < risk:
            diary.write("fault", kind=point)
            die()

    points.arm(point, strike)


for point, risk in RISKS.items():
    at_risk(point, risk)
