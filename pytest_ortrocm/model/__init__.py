"""Results, and the rule for passing."""
