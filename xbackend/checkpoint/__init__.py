"""Saving, resuming and exporting checkpoints, whose format all engines share. See docs/resuming.md."""
