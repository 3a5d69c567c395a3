"""A reader of bash that executes nothing."""
