"""Derive random seeds from descriptive keys, so that no random stream depends on the rank or on earlier draws."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """Hash the parts of `key` to a 63-bit seed, which is the same on every machine and Python version.

    For example, `derive_seed(seed, "noise", step)` would give each step a noise stream of its own.
    """
    name = "\0".join(str(part) for part in key)
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    # Dropping one bit makes the seed fit a signed 64-bit integer.
    return int.from_bytes(digest, "little") >> 1
