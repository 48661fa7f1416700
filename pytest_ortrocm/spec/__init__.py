"""What the user asked for: suites, manifests and exclusions, as plain data."""
