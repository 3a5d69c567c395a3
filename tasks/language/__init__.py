"""What every task for a causal language model shares: its checks, its exports and generating text."""
