"""Fetching and caching test data."""
