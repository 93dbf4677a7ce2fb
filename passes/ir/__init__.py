"""The graph that the passes work on, what we know of its ops, and the forms that their results take."""
