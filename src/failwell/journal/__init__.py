"""The shared record of runs: one interface, with Redis and SQL behind it."""
