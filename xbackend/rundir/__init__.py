"""Manage a run's output folder: checkpoint manifests, metrics, events, and the settings that a resume restores."""
