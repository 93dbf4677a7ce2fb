"""Run an op, or a stretch of ops, in pieces that fit."""
