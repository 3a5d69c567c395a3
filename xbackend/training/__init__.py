"""The one training loop, and the parts that every engine shares."""
