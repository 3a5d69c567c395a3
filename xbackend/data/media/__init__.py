"""The data pipeline of diffusion models, from image and video files to batches of cached latents.

1. `listing` finds the files and their captions, and returns a `MediaRow` for each.
2. `index` decodes each file once, and returns a `Probe` with its size and length.
3. `buckets` cuts each file into clips. A bucket is a shape (frames, height, width) that a whole batch shares.
4. `survey` runs the steps above, and returns a `Survey` of the examples and of the files that were not used.
5. `plan` wraps the survey for the workers, which read the examples in the order that `order` computes.
"""
