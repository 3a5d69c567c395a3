"""Engines lay a family's units out on ranks and run updates."""
