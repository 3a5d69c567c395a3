"""Telling one set of weights from another, however its tensors are dealt out to files."""

import hashlib
from collections.abc import Mapping

from xbackend.files.digests import Span, span_digests
from xbackend.job.stored import StoredTensor

#: How the fingerprints begin that cover every byte. Those without it were written in format 1, and are sampled.
_PREFIX = "sha256:"
_WINDOWS = 16
_WINDOW_BYTES = 256


def fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    """A digest of each tensor's name, type and shape, and of all its bytes. It is stored, so the rule must hold."""
    names = sorted(tensors)
    contents = span_digests([Span(tensors[name].file, tensors[name].span) for name in names])
    digest = hashlib.sha256()
    for name, content in zip(names, contents, strict=True):
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)} {content}\n".encode())
    return _PREFIX + digest.hexdigest()


def has_fingerprint(tensors: Mapping[str, StoredTensor], stored: str) -> bool:
    """Whether these are the weights of which a checkpoint or a trace has `stored`, by the rule that wrote it."""
    if stored.startswith(_PREFIX):
        return fingerprint(tensors) == stored
    return sampled_fingerprint(tensors) == stored


def sampled_fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    """The fingerprint of checkpoints and traces in format 1, which reads only 4 KB of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        size = min(len(tensor.span), _WINDOW_BYTES)
        with tensor.file.open("rb", buffering=0) as stream:
            for window in range(_WINDOWS):
                stream.seek(tensor.span.start + (len(tensor.span) - size) * window // (_WINDOWS - 1))
                digest.update(stream.read(size))
    return digest.hexdigest()
