"""The engine on megatron-core. Its `spec` and `footprint` modules load no torch."""
