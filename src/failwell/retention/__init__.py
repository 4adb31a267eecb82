"""Keeps the journal within its bounds."""
