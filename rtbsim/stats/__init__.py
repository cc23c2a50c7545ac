"""Confidence intervals, rankings and the block bootstrap."""
