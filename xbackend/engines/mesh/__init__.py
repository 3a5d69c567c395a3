"""The mesh engine: Paddle-style auto-parallel on DTensor, FSDP2 and torch's pipeline schedules."""
