"""Compute a fingerprint that identifies a set of weights, regardless of how they are sharded into files.

Checkpoints and traces store the fingerprint of the pretrained weights, to detect later that those have changed.
"""

import hashlib
from collections.abc import Iterable, Mapping

from xbackend.job.stored import StoredTensor, content_digests, group_pickled_by_file, read_pickled

#: The prefix of a full fingerprint, which hashes every byte. An earlier release (checkpoint format 1) wrote sampled
#: fingerprints, which have no prefix.
_PREFIX = "sha256:"
#: A sampled fingerprint reads this many evenly spaced windows of each tensor.
_WINDOWS = 16
_WINDOW_BYTES = 256


def fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    """Return a digest of each tensor's name, type, shape and bytes. Checkpoints store it, so its rule cannot change."""
    tensors = _as_stored(tensors)
    names = sorted(tensors)
    contents = content_digests([tensors[name] for name in names])

    digest = hashlib.sha256()
    for name, content_digest in zip(names, contents, strict=True):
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
    tensors = _as_stored(tensors)
    pickled_samples = _sample_pickled_tensors(tensors.values())

    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        if tensor.is_pickled:
            digest.update(pickled_samples[tensor])
            continue
        with tensor.file.open("rb", buffering=0) as stream:
            for window in _list_windows(len(tensor.span)):
                stream.seek(tensor.span.start + window.start)
                digest.update(stream.read(len(window)))
    return digest.hexdigest()


def _sample_pickled_tensors(tensors: Iterable[StoredTensor]) -> dict[StoredTensor, bytes]:
    """Return the joined windows of each pickled tensor."""
    samples = {}
    for file, pickled in group_pickled_by_file(tensors).items():
        contents = read_pickled(file, [tensor.key for tensor in pickled])
        for tensor, content in zip(pickled, contents, strict=True):
            samples[tensor] = b"".join(content[window.start : window.stop] for window in _list_windows(len(content)))
    return samples


def _list_windows(tensor_bytes: int) -> list[range]:
    """Return the offsets that a sampled fingerprint reads of a tensor."""
    window_bytes = min(tensor_bytes, _WINDOW_BYTES)
    last_start = tensor_bytes - window_bytes
    starts = [last_start * window // (_WINDOWS - 1) for window in range(_WINDOWS)]
    return [range(start, start + window_bytes) for start in starts]


def _as_stored(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors with each quantized one replaced by the several that its file holds."""
    stored = {}
    for name, tensor in tensors.items():
        if tensor.derivation:
            stored.update({part.key: part for part in tensor.list_file_tensors()})
        else:
            stored[name] = tensor
    return stored
