"""Running beyond this machine."""
