"""Next-token prediction on a stream of text."""
