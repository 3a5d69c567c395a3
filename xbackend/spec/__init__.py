"""The torch-free halves of backends, families and engines: all that checking and rendering need."""
