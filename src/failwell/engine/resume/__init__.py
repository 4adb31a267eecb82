"""Resuming a run: ``choice`` says what would run again, and ``resuming`` runs it."""
