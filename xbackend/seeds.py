"""Random streams named by what they are for, so that none depends on a rank or on what was drawn before."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """Return a 63-bit seed that is the same for `key` on every machine and Python version."""
    name = "\0".join(str(part) for part in key)
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    # Dropping one bit makes the seed fit a signed 64-bit integer.
    return int.from_bytes(digest, "little") >> 1
