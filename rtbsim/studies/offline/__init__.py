"""Offline replay of a bid log."""
