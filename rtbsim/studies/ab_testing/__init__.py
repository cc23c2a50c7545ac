"""Marketplace A/B tests."""
