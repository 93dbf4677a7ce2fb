"""How long an op or a transfer takes on a hardware profile."""
