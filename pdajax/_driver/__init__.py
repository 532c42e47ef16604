"""Running any solver: the outer loop, stopping, the trace and the progress bar."""
