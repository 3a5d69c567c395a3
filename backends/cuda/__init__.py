"""NVIDIA GPUs, over NCCL."""
