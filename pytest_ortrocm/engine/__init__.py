"""Taking a job from its request for GPUs to its result."""
