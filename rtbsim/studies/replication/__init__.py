"""Replications, comparisons and sweeps on shared seeds."""
