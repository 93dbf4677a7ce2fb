"""Bring a model's values in and out: placing, initialising, loading and saving."""
