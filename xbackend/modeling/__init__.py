"""Building a job's model: its family, its LoRA and its starting weights."""
