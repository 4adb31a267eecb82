"""A lab as the engineer on call meets it: through the command line and the dashboard."""

from apps.front_ends.desk import HOSTILE, Desk

__all__ = ["HOSTILE", "Desk"]
