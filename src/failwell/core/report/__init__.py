"""From a run's record to its report, and to the state that it ends in."""
