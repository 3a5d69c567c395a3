"""Autoregressive pyramid flow, with the miniFLUX transformer."""
