"""Operators that are composed of torch's own, and a tracer that counts their work."""
