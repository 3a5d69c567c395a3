"""The job file: its schema, loading and checks. Nothing here loads torch."""
