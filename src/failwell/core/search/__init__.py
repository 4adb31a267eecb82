"""What can be searched in a run, and what a search means."""
