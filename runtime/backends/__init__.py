"""The `Device` interface, and one module for each kind of device."""
