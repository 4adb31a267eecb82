"""For a worker's ``imports``: as after a day of waiting for the result backend."""

from failwell.actions import postponing

postponing.PATIENCE = postponing.LATER // 2
