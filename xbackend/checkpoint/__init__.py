"""The one checkpoint format: saving, resuming and exporting. docs/resuming.md describes it."""
