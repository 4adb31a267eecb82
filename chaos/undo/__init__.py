"""Rolls random workflows back while workers are killed, and checks a ledger."""
