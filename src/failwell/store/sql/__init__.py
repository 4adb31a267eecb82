"""The journal on PostgreSQL or SQLite."""
