"""The modes and patches through which we see what a step's Python does."""
