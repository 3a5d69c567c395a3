"""From a job to running workers, directly or through a rendered script."""
