"""Record what a step's Python does to tensors, without doing it yet."""
