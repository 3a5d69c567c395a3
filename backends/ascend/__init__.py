"""Ascend NPUs, over HCCL."""
