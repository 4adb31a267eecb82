"""The journal: one interface, with Redis and SQL behind it."""
