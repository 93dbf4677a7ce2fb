"""Plan a step without running it."""
