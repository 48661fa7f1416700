"""Which launch starts next, and on which GPUs. Nothing here starts a process."""
