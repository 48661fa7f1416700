"""Taking a suite from its request for GPUs to its result."""
