"""The chores that every worker shares beside its tasks."""
