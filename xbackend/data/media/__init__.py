"""The data of diffusion models: from image and video files to buckets of cached latents.

`listing` finds the files and their captions, `index` decodes each file once, `buckets` cuts clips from them, and
`survey` runs these steps. `plan` hands the result to the workers, which read it in the order that `order` gives.
"""
