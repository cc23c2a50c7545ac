"""Runs tasks in processes or on a cluster, and caches their results."""
