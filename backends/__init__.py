"""The built-in platforms. The core finds them through the entry-point group `xbackend.backends`."""
