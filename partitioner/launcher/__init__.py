"""Put a program that knows nothing of us under a budget: `partitioner.install` and `partitioner run`."""
