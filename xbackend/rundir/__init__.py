"""A run's folder: its checkpoints' manifests, its metrics and events, and what a resume takes from them."""
