"""The messages between pytest, the helper processes and the ranks."""
