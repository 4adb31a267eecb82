"""The twin run: healthy workflows, under faults that plain Celery survives."""
