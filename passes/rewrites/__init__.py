"""Changes to a graph that keep its results and shorten the lives of its values."""
