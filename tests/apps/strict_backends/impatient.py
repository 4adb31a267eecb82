"""For a worker's ``imports``: as after a day of waiting for the result backend."""

from failwell.engine.step import deferring

deferring.PATIENCE = deferring.MIN_DELAY // 2
