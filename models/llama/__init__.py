"""Llama, and the models that share its layout: Mistral, Qwen2 and Qwen3."""
