"""Tournaments of agents."""
