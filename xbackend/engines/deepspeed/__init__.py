"""The engine on DeepSpeed: ZeRO, offloading and pipelines. Its `spec` and `footprint` modules load no torch."""
