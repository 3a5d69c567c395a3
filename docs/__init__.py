"""The documentation. It is installed too, since `xb schema` takes its descriptions from it."""
