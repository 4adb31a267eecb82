"""What makes a run partial though its steps pass their work on."""
