"""Pure rules and data: nothing in this package does I/O."""
