"""``start``: a run that is in the journal before it is in the broker, with its key and deadline."""
