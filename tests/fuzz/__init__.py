"""A differential fuzzer: random training scripts, run eagerly and under partitioner. `__main__.py` is its command."""
