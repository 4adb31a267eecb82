"""Rolls a run back: keeps what each undo needs, decides, and sends the undos."""
