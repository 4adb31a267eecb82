"""Runs Celery's own canvas tests with failwell installed. See docs/contributing/upstream.md."""
