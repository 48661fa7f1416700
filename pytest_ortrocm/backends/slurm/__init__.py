"""Running each launch as a Slurm job or step."""
