"""This process's part in a job of several."""
