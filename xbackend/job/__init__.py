"""The job file: the TOML file that describes one training run. No module of this package imports torch.

`schema` defines the keys, `file` loads them, `model` resolves the model that they name, and `checks` validates the
parallel layout and fills in the devices and the batch size.
"""
