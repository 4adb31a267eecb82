"""What failwell costs, measured beside plain Celery on real workers and servers."""
