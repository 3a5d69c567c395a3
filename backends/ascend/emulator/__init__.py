"""The emulator that `--emulate` puts in torch_npu's place. It enforces the documented limits of Atlas A2 and A3."""
