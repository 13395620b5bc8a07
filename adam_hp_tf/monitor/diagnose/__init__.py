"""What the measurements say about the run."""
