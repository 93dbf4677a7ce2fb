"""From the graph that one process would run to this process's part of it: one pass for each axis of a layout."""
