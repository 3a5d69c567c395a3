"""Which captions are longer than the model takes."""

from collections.abc import Collection

from xbackend.errors import InputError
from xbackend.job.components import locate
from xbackend.job.model import ResolvedModel
from xbackend.spec.media import RANDOM, MediaSpec

#: A tokenizer adds at most so many of its own: a start, an end, and a mark before the first word.
_ADDED_TOKENS = 3


def cut_captions(captions: Collection[str], model: ResolvedModel, tokens: int) -> set[str]:
    """By the tokenizer of the main text encoder. Raises InputError if that is needed and not at hand."""
    # No token is shorter than a byte, so for short captions no tokenizer need be loaded.
    long = [caption for caption in captions if len(caption.encode()) + _ADDED_TOKENS > tokens]
    spec = model.family
    assert isinstance(spec, MediaSpec)
    if not long or not spec.text_encoders:
        return set()
    name = max(spec.text_encoders.values(), key=lambda encoder: encoder.is_large).tokenizer
    if model.components.get(name) == RANDOM:
        return {caption for caption in long if len(caption.encode()) > tokens}
    path = locate(spec, name, model.components, weights=False)

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # The parsers' and transformers' errors have no common base.
        raise InputError(f"{path} is no tokenizer: {str(error).strip().partition(chr(10))[0]}") from None
    return {caption for caption in long if len(tokenizer.encode(caption, verbose=False)) > tokens}
