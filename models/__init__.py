"""The built-in model families. The core finds them through the entry-point group `xbackend.models`."""
