"""A worker that logs in failwell's name, for testing the guard against that."""
