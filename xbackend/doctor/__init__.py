"""`xb doctor`: what is installed, and whether this machine's devices compute and communicate rightly."""
