"""Determine the meaning of each column, and parse its values."""
