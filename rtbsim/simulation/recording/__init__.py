"""What a run records for its result."""
