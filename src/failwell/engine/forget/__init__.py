"""Erases a run: ``erasing`` from the journal, and ``traces`` from everywhere else."""
