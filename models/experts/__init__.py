"""The mixtures of experts in transformers' language models: finding them, and their arithmetic."""
