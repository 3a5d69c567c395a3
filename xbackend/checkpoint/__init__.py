"""The one checkpoint format: saving, resuming and exporting. docs/checkpoints.md describes it."""
