"""Utilities that every layer uses: validation, compilation, random streams and files."""
