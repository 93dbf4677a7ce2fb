"""One owner per device: who holds what, the plan cache, syncs and recovery."""
