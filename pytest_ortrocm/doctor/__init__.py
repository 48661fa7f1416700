"""The checks of ``ortrocm doctor``."""
