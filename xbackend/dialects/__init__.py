"""Other trainers' scripts and configs, read as jobs. Nothing here runs them, or loads torch."""
