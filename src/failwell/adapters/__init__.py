"""What differs by result backend, broker or Celery version, and Celery's private names."""
