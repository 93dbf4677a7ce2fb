"""Our tensors, and who owns and may see their memory."""
