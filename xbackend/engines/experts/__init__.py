"""Mixtures of experts in every engine: sharding them, sending tokens to them, and balancing their load."""
