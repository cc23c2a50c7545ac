"""Optima, equilibria and regret of a finished run."""
