"""Random streams named by what they are for, so that none depends on a rank or on what was drawn before."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that is the same for `key` on every machine and Python version."""
    digest = hashlib.blake2b("\0".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
