"""The deepspeed engine: ZeRO, offload and pipeline stages on DeepSpeed."""
