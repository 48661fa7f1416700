"""Code that the suites share. Only ranks import it, never the controlling pytest."""
