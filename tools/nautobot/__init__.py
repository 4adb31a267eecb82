"""Nautobot from PyPI, with failwell installed. `make test-nautobot` runs these tests."""
