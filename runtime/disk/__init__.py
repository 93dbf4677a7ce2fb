"""The disk tier: spill files, and the threads that read and write them."""
