"""Compute a fingerprint that identifies a set of weights, regardless of how they are sharded into files.

Checkpoints and traces store the fingerprint of the pretrained weights, to detect later that those have changed.
"""

import hashlib
from collections.abc import Mapping

from xbackend.files.digests import Span, span_digests
from xbackend.job.stored import StoredTensor

#: The prefix of a full fingerprint, which hashes every byte. An earlier release (checkpoint format 1) wrote sampled
#: fingerprints, which have no prefix.
_PREFIX = "sha256:"
#: A sampled fingerprint reads this many evenly spaced windows of each tensor.
_WINDOWS = 16
_WINDOW_BYTES = 256


def fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    """Return a digest of each tensor's name, type, shape and bytes. Checkpoints store it, so its rule cannot change."""
    names = sorted(tensors)
    spans = [Span(tensors[name].file, tensors[name].span) for name in names]

    digest = hashlib.sha256()
    for name, content_digest in zip(names, span_digests(spans), strict=True):
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)} {content_digest}\n".encode())
    return _PREFIX + digest.hexdigest()


def has_fingerprint(tensors: Mapping[str, StoredTensor], stored: str) -> bool:
    """Return whether the tensors match `stored`, a full or sampled fingerprint from a checkpoint or a trace."""
    if stored.startswith(_PREFIX):
        return fingerprint(tensors) == stored
    return sampled_fingerprint(tensors) == stored


def sampled_fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    """Return the fingerprint of checkpoints and traces in format 1, which reads only 4 KB of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        window_bytes = min(len(tensor.span), _WINDOW_BYTES)
        last_offset = len(tensor.span) - window_bytes
        with tensor.file.open("rb", buffering=0) as stream:
            for window in range(_WINDOWS):
                offset = last_offset * window // (_WINDOWS - 1)
                stream.seek(tensor.span.start + offset)
                digest.update(stream.read(window_bytes))
    return digest.hexdigest()
