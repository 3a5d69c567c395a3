"""What `--emulate` puts in torch_npu's place: Atlas A2 and A3 as they are documented, and stricter than gloo."""
