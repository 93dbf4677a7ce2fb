"""Buffers on the device and on the host, and the pools that they come from."""
