"""Choose a policy: the side that runs each op, and what is saved, recomputed, moved or quantized."""
