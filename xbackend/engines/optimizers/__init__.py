"""The optimizers that the engines use, and the moving average of the weights."""
