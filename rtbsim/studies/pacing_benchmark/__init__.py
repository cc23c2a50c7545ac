"""The pacing suite and the ship check."""
