"""CogVideoX 1.0 and 1.5, from text or from an image."""
