"""The engine on megatron-core. Only `spec` is free of torch."""
