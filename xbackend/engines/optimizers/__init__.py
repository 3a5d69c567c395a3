"""The optimizers, and the average of the weights."""
