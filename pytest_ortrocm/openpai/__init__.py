"""Submitting a job to an OpenPAI cluster."""
