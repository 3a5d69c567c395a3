"""The parts of diffusion training around the transformer: frozen encoders, noise, and sample generation."""
