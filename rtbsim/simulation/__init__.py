"""A running market: the SimPy processes and what they record."""
