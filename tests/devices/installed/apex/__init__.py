"""A fake Apex, with just enough in it for megatron-core to choose Apex's optimizer over torch's."""
