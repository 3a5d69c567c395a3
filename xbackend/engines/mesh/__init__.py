"""The mesh engine: Paddle-style auto-parallel on torch's DTensor, FSDP2 and pipeline schedules."""
