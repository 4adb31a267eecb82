"""An app with tasks that go wrong on request, and a record of what they really did."""

from lab.rig import Lab
from lab.tasks import Boom, QuotaError

__all__ = ["Boom", "Lab", "QuotaError"]
