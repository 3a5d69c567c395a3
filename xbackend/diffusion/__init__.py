"""What training needs around a diffusion transformer: its frozen encoders, its noise and its samples."""
