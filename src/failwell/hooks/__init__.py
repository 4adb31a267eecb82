"""Where failwell attaches to Celery. A hook recognises an event and calls the engine."""
