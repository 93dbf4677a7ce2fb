"""What generated code calls: one instruction at a time, on any back end."""
