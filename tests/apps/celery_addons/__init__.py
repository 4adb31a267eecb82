"""An app that uses Celery's add-ons. What they would send to a service goes to a file."""
