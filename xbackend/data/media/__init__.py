"""From image and video files to buckets of cached latents."""
