"""Signals that failwell sends."""

from celery.utils.dispatch import Signal

#: Sent by one worker when a cause gains its first run, or its first for
#: ``failwell_alert_again_after``.
#: The sender is the app; ``cause`` is a dict and ``run_id`` is the run that showed it.
cause_opened = Signal(name="failwell.cause_opened", providing_args={"cause", "run_id"})
