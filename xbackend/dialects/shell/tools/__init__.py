"""Programs whose output follows from their arguments and their input, such as `tr` and `bc`. None is run."""
