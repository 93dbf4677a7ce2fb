"""The life of a compiled call, the syncs inside it, and the ops between calls."""
