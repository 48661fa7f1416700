"""Baselines and test data."""
