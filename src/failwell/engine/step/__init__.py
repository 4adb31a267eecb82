"""The life of one step. Start with ``executor.py``."""
