"""Training a diffusion model to denoise captioned images and videos."""
