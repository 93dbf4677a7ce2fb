"""Embedding tables by key: rows in RAM and on disk, in one process or spread over several."""
