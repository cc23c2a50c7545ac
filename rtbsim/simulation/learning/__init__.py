"""Training histories, refits and exploration during a run."""
