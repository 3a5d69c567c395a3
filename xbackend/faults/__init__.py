"""Stopping a run cleanly, and finding out why one failed."""
