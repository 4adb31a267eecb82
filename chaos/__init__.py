"""Workflows on real workers while workers and servers fail, and a check of what they did."""
