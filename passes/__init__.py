"""Pure functions from a recorded graph to generated code. No real tensor comes here."""
