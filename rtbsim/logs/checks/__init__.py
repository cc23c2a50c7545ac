"""Checks over the whole log: statistics, duplicates, leakage and plausibility."""
